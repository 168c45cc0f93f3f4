"""`launch.timeout` holds in the groups that DeepSpeed makes for itself."""

from datetime import timedelta

import pytest
import torch

from tests.support import jobs

TIMEOUT = 321


def _assert_deepspeeds_group_has_the_timeout():
    from deepspeed.utils import groups

    group = groups._get_data_parallel_group()  # the engine's, in which it reduces gradients
    assert group is not torch.distributed.group.WORLD
    assert group._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=TIMEOUT)


def _after_training(run):
    from zlaunch.training.loop import train_rank
    from zlaunch.zero.engine import Engine

    Engine.close = lambda _: _assert_deepspeeds_group_has_the_timeout()
    train_rank(run)


def _in_a_script(_run):
    from zlaunch.zero.group import ready_for_a_script

    ready_for_a_script("cpu", TIMEOUT)
    _assert_deepspeeds_group_has_the_timeout()


@pytest.mark.parametrize("work", [_after_training, _in_a_script])
def test_the_timeout_reaches_deepspeeds_clone_of_the_world_group(tmp_path, llama, data, work):
    spec = jobs.write_spec(tmp_path, llama, data, ranks=1, zero={"stage": 2, "resident": "auto", "deepspeed": None})
    jobs.on_ranks(spec, f"launch.timeout={TIMEOUT}", work=work)
