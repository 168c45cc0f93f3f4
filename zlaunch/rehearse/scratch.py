from zlaunch.rehearse import scratch_folder  # noqa: F401
