"""`zlaunch schema`: the spec's JSON Schema, for editors."""

from zlaunch.spec.json_schema import schema_text


def schema() -> None:
    print(schema_text(), end="")
