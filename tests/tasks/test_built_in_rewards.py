"""GRPO's built-in rewards, and what the spec says of its rewards. No ranks."""

import pytest
import yaml

from zlaunch.errors import UsageError
from zlaunch.rewards.builtin import BUILT_IN
from zlaunch.spec import SpecFile
from zlaunch.spec.rewards import reward_entries

WORKED = "She sells 16 - 3 = <<16-3=13>>13 a day.\n#### 1,234"


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        (WORKED, ["So she makes $1,234.", "#### 1234\nQ: 5 more", "1234.00"], ["13", "1234 or 13", "1,2345", ""]),
        (18, ["9 * 2 = 18", r"\boxed{18} of 20", "<answer> 18 eggs </answer> 3", "**18**"], ["-18", "18.5", "118"]),
        (18, [r"<answer>\boxed{x = 18}</answer>", "#### Step 2: add\nIt is 18"], ["<answer>3 or 18</answer>"]),
        (2, [r"\boxed{2 \text{ cm}}", "5-2"], [r"\boxed{\sqrt{2}}", r"\boxed{2x}", r"\boxed{2\pi}", r"\boxed{3} 2"]),
        (-3, ["It is -3.", "\N{MINUS SIGN}3", "-$3"], ["5-3", "3"]),
        (0.5, ["1/2", r"\boxed{\dfrac{1}{2}}", ".5"], ["1/0", "5", "0.51", "9" * 5000]),
        (1e-05, ["0.00001"], ["5"]),
        (7, ["<think>3</think>7"], ["<think>7</think>", "<think>so 7"]),
        ("So there are 12 apples in all.", ["12"], ["13"]),
        (r"We get $\boxed{x^{2} + 1}$.", [r"\boxed{x^{2}+1}"], ["1", r"\boxed{x^{2}+1", r"\boxed{x^{3}+1}"]),
        ("B", ["The answer is (b).", "**Answer:** B", "B"], ["A, not B", "The answer is A"]),
        ("B", ["The answer is B) Paris", 'The answer is "B".'], ["The answer is A) B"]),
        (18, ["The answer is 18. Check: 9 * 2", "The answer is 9 * 2, so 18"], ["The answer is 20. It is not 18"]),
        (18, ["<answer>Jo's total is $18 a day.</answer>", r"\boxed {+18} 3"], [r"\boxed{not 18}", r"\boxed{18"]),
        (18, [r"\boxed{x = 9 * 2 = 18}"], [r"\boxed{x=3 \text{ or } x=18}", r"\boxed{a=1, a=18}", r"\boxed{x >= 18}"]),
        (5, [r"\boxed{5\text{ cm}^2}", r"\boxed{5 \text{ m}}", "<answer>5 km/h</answer>", "It is 5 m^2"], ["5 x^2"]),
        (2, ["1/0.5"], [r"It is $\sqrt{2}$", "It is x^2", "5 m^2", r"\boxed{2 pi}", r"\boxed{minus 2}"]),
        (3.5, [r"\boxed{3\frac{1}{2}}"], [r"\boxed{\frac{31}{2}}"]),
        (210, ["**210**"], ["2**10", r"\boxed{2**10}"]),
        (r"\leftarrow", [r"\boxed{\leftarrow}"], [r"\boxed{\rightarrow}"]),
        ("1 2\n3 4", ["1 2\n3 4"], ["4"]),
        (r"\boxed{}", [], [""]),
        ("Apollo 11", ["apollo 11"], ["11"]),
        (["Paris", "Paname"], ["Paname", "paris."], ["Rome"]),
        ([{"role": "assistant", "content": WORKED}], ["1234"], ["13"]),
    ],
)
def test_a_final_answer_is_found_and_compared(expected, right, wrong):
    completions = right + wrong
    rewards = BUILT_IN["final_answer"]()(completions, answer=[expected] * len(completions))
    assert dict(zip(completions, rewards, strict=True)) == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


def test_a_final_answer_has_a_column_and_a_place():
    final_answer = BUILT_IN["final_answer"]
    chats = [[{"role": "assistant", "content": text}] for text in ("0", r"\boxed{0} 1", "#### 0", "<answer>0</answer>")]
    assert final_answer()(chats, answer=[0, None, " ", 1], solution=[1, 0, None, 0]) == [1, 1, None, 0]
    found = {"boxed": [0, 1, 0, 0], "hashes": [0, 0, 1, 0], "tags": [0, 0, 0, 1], "last_number": [1, 0, 1, 1]}
    for place, rewards in found.items():
        assert final_answer("gold", place)(chats, gold=["0"] * 4, answer=[5] * 4) == rewards


def test_formats():
    texts = [
        "<think>a\nb</think> c\n",
        "<think>a</think> ",
        "a</think>c",
        "<think><think>a</think>c",
        "x<think>a</think>c",
    ]
    assert BUILT_IN["think_format"]()(texts) == [1, 0, 0, 0, 0]
    assert BUILT_IN["think_format"](opened=True)(texts) == [0, 0, 1, 0, 0]
    assert BUILT_IN["format"](r"a.b.*c$")(texts) == [1, 0, 0, 0, 0]


def test_lengths():
    from trl.rewards import get_soft_overlong_punishment

    ids = [[0] * count for count in range(1, 24)]
    assert BUILT_IN["overlong"](20)(ids) == get_soft_overlong_punishment(20, 4)(ids)
    assert BUILT_IN["overlong"](20, 7)(ids) == get_soft_overlong_punishment(20, 7)(ids)
    assert BUILT_IN["length"](4, target=2)(ids[:4]) == [-0.25, 0, -0.25, -0.5]


@pytest.fixture
def spec_with(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("rows.jsonl", "mine.py"):
        (tmp_path / name).touch()

    def load(*rewards):
        spec = {"task": "grpo", "model": "org/model", "data": "rows.jsonl", "output": "run"}
        (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec | {"grpo": {"rewards": list(rewards)}}))
        return SpecFile(tmp_path / "spec.yaml").spec

    return load


def test_each_reward_gets_a_name_of_its_own(spec_with):
    named = {"function": "overlong", "name": "length"}
    spec = spec_with("length", named, "length", "mine.py:get_score", {"model": "org/judge"})
    assert [entry.name for entry in reward_entries(spec.grpo)] == ["length_2", "length", "length_3", "score", "judge"]


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        (["accuracy"], "accuracy is no built-in reward (final_answer, "),
        (["org/judge"], "write {model: org/judge}"),
        (["mine.py"], "as mine.py:function"),
        (["other.py:score"], "there is no file other.py"),
        (["format"], "needs a `pattern`"),
        ([{"function": "format", "options": {"pattern": "("}}], "no regular expression"),
        ([{"function": "length", "options": {"targt": 3}}], "has no option `targt`"),
        ([{"function": "length", "options": {"target": 257}}], "the limit of 256 tokens"),
        ([{"function": "final_answer", "options": {"find": "box"}}], "the option `find`"),
        ([{"function": "length", "quantize": "int8"}], "`quantize` is for a reward model"),
        ([{"function": "length", "model": "org/judge"}], "a `function` or a `model`"),
        ([{"function": "length", "weight": 0}], "nothing would be learnt"),
        ([{"function": "length", "name": "a"}, {"function": "overlong", "name": "a"}], "two rewards have the name a"),
        ([{"model": "./judge"}], "there is no model folder ./judge"),
        ([{"model": "org/judge", "options": {"a": 1}}], "takes no `options`"),
    ],
)
def test_a_wrong_entry_is_refused_at_its_line(spec_with, rewards, message):
    with pytest.raises(UsageError, match=r"spec.yaml:\d+") as refusal:
        spec_with(*rewards)
    assert message in str(refusal.value)
