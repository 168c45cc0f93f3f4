"""A model that is gathered once for a rollout. Assertions inside `work` run on every rank."""

from functools import partial

import pytest
import torch

from tests.support import jobs
from tests.support.sweeps import sweep
from tests.zero.test_engine import begin
from tests.zero.test_turns import RATE, loss_of, two_stacks, unloaded


def sample_between_steps(run):
    from zlaunch.zero.internals import coordinator_of

    engine, spec = begin(run)
    models, plain = two_stacks(), two_stacks()
    models["b"].requires_grad_(False)
    engine.prepare({key: unloaded(models[key], plain[key]) for key in models}, resident=spec.zero.resident)
    optimizer = torch.optim.SGD(plain["a"].parameters(), lr=RATE)
    has_prefetched = []
    trained, frozen = (models[key].blocks[-1].weight for key in "ab")  # Inside a run, reading one would gather it.

    def loss(step):
        value = loss_of(models["a"], step, engine.rank, 0)
        has_prefetched.append(coordinator_of(engine.state.stage.engine).is_complete_trace())
        return value

    def sample(is_whole):
        assert is_whole == engine.gathers_for_generation
        for call in range(2 * engine.rank if is_whole else 2):
            torch.testing.assert_close(*(loss_of(one["a"], 9, engine.rank, call) for one in (models, plain)))
        assert frozen.isnan().all()

    for step in range(6):
        engine.gathers_for_generation = step % 3 > 0
        engine.run_gathered(models["a"], sample)
        assert trained.isnan().all()
        engine.run(partial(loss_of, models["b"], step, engine.rank, 0))  # as a reward model is
        engine.step([partial(loss, step)], RATE)
        optimizer.zero_grad()
        sum(loss_of(plain["a"], step, rank, 0) for rank in range(engine.ranks)).backward()
        optimizer.step()
    assert all(has_prefetched[2:])


@pytest.mark.parametrize(
    ("ranks", "offload", "resident"), [(3, "none", 0.2), sweep(2, "all", False), sweep(1, "none", False)]
)
def test_ranks_call_it_as_they_like_and_the_steps_keep_their_prefetching(
    tmp_path, llama, data, ranks, offload, resident
):
    zero = {"offload": offload, "resident": resident, "deepspeed": {}}
    spec = jobs.write_spec(tmp_path, llama, data, ranks=ranks, zero=zero, train={"max_grad_norm": 0})
    jobs.on_ranks(spec, work=sample_between_steps)
