# zlaunch run examples/trainer/spec.yaml examples/trainer/train.py
output: runs/trainer    # where the script saves, so that zlaunch checks the result
