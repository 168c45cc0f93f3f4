"""`zlaunch rehearse` on the video families' published configs, with no weights."""

import pytest

from tests.rehearse.test_rehearse import ADAM, miniature, rehearsed, scratch  # noqa: F401 (a fixture)
from tests.support import clips, full_size, pipelines, video_families, wan

PICTURE = (48, 32)


def spec_for(folder, kind, **sections):
    """It leaves the size and the lengths at their defaults."""
    for number, frames in enumerate([30, 130, 26]):
        clips.write_clip(folder / f"data/{number:02}.mp4", clips.random_frames(frames, PICTURE, number), 24)
    base, data = full_size.save_pipeline(folder / "base", kind), {"resolution": None, "prompt": "a fox"}
    return pipelines.write_spec(folder, base, folder / "data", 2, data, ADAM | {"batch_size": 1}, lora={}, **sections)


def test_the_miniature_has_few_frames(tmp_path):
    samples = {"frames": 81, "prompts": [{"prompt": "a hen", "frames": 49}]}
    spec, _ = miniature(spec_for(tmp_path, "wan21", eval=samples))

    assert (spec["data"]["frames"], spec["eval"]["frames"]) == ([5, 9], 9)
    assert not spec["eval"]["prompts"][0].get("frames")


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [*wan.KINDS, *video_families.KINDS])
def test_a_lora_on_4_bits_with_an_ema_is_rehearsed_up_to_a_video_from_the_result(tmp_path, kind):
    pipelines.image(PICTURE, 0).save(tmp_path / "first.png")
    picture = {"image": str(tmp_path / "first.png")} if kind.endswith(("i2v", "5b")) else {}
    sections = {"eval": {"prompts": [{"prompt": "a hen"} | picture]}, "export": {"merge": True, "comfyui": True}}
    out = rehearsed(spec_for(tmp_path, kind, **sections), "model.quantize=nf4", "train.ema=0.5")

    assert "with the stock loader: it draws a video" in out
    assert "data.resolution=" in out
    assert "data.frames=" in out
