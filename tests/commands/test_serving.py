"""The lines that end a run: their Python gives the answer of the run's own sample, and their commands are whole."""

import shlex

import pytest

from tests.support import jobs, launchers, sweeps
from zlaunch.export.serving import ANSWER_TOKENS

SYSTEM = 'A secret\'s "prompt"'


@pytest.mark.parametrize("form", sweeps.each(["chat", "plain", "formatted"], always=["chat", "formatted"]))
def test_the_lines_prompt_the_model_as_it_trained(tmp_path, llama, data, form, capsys):
    chat = form == "chat"
    rows = {"template": chat, "system": SYSTEM}
    if form == "formatted":
        rows = {"path": [{"path": str(data), "prompt_format": "A secret: {prompt}"}]}
    evaluation = {"prompts": ["red fox?"], "max_new_tokens": ANSWER_TOKENS}
    output = str(tmp_path / "My $(run)")
    job = jobs.forked(
        jobs.write_spec(tmp_path, llama, data, 1, data_keys=rows, eval=evaluation, lora={}, output=output)
    )
    (sample,) = jobs.json_lines(job.output / "samples/step-2.jsonl")
    (result,) = job.summary["results"]
    commands = [shlex.split(line) for line in result["serving"].splitlines() if not line.startswith("#")]
    merge, vllm, convert, server, ollama = commands
    merged = launchers.zlaunch(*merge[1:]).stdout.partition("To load it:\n")[2]
    capsys.readouterr()

    for python in (result["python"], merged.replace("\n    ", "\n")):
        exec(python, {})
        assert capsys.readouterr().out == f"{sample['answer']}\n"
        assert "A secret" in python
        assert ("apply_chat_template" in python) == chat
    assert result["serving"].splitlines()[-1] in job.out
    assert vllm[2] == convert[2] == f"{output}/model-merged"
    assert convert[-1] == server[2] == "my-run.gguf" == ollama[1].removeprefix("FROM ./")
    card = (job.output / "model/README.md").read_text()
    assert "model.generate" in card
    assert "secret" not in card
    assert "red fox" not in card
