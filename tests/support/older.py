"""Runs as an earlier release would have stored them."""

import json

from zlaunch.cache import digest_of


def forget_keys(output, *keys):
    """Takes dotted keys out of the spec in a run's record and in its checkpoints."""

    def forget(record):
        for section, name in (key.split(".") for key in keys):
            del record["spec"][section][name]
        return record

    path = output / "config/run.json"
    path.write_text(json.dumps(forget(json.loads(path.read_text()))))
    for path in output.glob("checkpoints/*/manifest.json"):
        manifest = json.loads(path.read_text())
        forget(manifest["run"])
        del manifest["checksum"]
        path.write_text(json.dumps(manifest | {"checksum": digest_of(manifest)}))
