"""The launcher's part of `zlaunch train`: prepare and plan, then start the ranks and follow them."""

import gc

import yaml

from zlaunch.launch.ranks import run_ranks
from zlaunch.plan.configs import accelerate_config, deepspeed_config
from zlaunch.plan.hardware import Machine
from zlaunch.plan.plan import Plan, make_plan
from zlaunch.run_folder import RunFolder, write_json
from zlaunch.screen.derived import derived_lines, plan_notes
from zlaunch.screen.screen import Screen
from zlaunch.spec import SpecFile
from zlaunch.tasks import task_class
from zlaunch.training.events import Event, following
from zlaunch.training.summary import Summary


def run_job(spec_file: SpecFile, run: RunFolder, screen: Screen, summary: Summary) -> None:
    plan = prepare_job(spec_file, run, screen, summary)
    gc.collect()  # the launcher's copy of the task holds a whole adapter

    def handle(event: Event) -> None:
        summary.absorb(event)
        screen.show(event)

    screen.stage(f"Starting {plan.ranks} rank{'s' * (plan.ranks > 1)}")
    with following(run.events, handle):
        run_ranks("zlaunch.commands.rank", run, plan.spec.launch.device, plan.ranks)
    screen.finish(summary.values)


def prepare_job(spec_file: SpecFile, run: RunFolder, screen: Screen, summary: Summary) -> Plan:
    """Leaves in the run folder all that the ranks need."""
    machine = Machine.detect()
    spec = machine.resolve(spec_file.spec)
    inputs = task_class(spec.task).fetch(spec, screen)
    screen.stage("Checking the model")
    task = task_class(spec.task)(spec, inputs, screen)
    plan = make_plan(task, machine)
    task.check()
    run.require_space(task.result_bytes + plan.samplings * task.snapshot_bytes)

    run.spec.write_text(yaml.safe_dump(plan.spec.as_written(), sort_keys=False))
    write_json(run.deepspeed_config, deepspeed_config(plan))
    run.accelerate_config.write_text(yaml.safe_dump(accelerate_config(plan, run.deepspeed_config.resolve())))
    write_json(run.job, {"inputs": inputs, "steps": plan.steps})
    summary.update(
        ranks=plan.ranks,
        device=spec.launch.device,
        parameters=plan.sizes.parameters,
        trainable_parameters=plan.sizes.trainable,
        examples=task.counts,
    )
    screen.begin(derived_lines(spec_file, plan, task, machine), plan.steps, task.unit)
    for note in plan_notes(plan, task):
        screen.note(note)
    return plan
