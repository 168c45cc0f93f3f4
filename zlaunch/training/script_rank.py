"""The former entry point of `zlaunch run`'s ranks."""

from zlaunch.training.rank import run_script
from zlaunch.training.worker import serve

if __name__ == "__main__":
    serve(run_script, tidily=True)
