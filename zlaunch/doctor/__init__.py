"""`zlaunch doctor`: checks whether this machine can train. Each check gives a `CheckResult`."""
