compute_environment: LOCAL_MACHINE
deepspeed_config:
  deepspeed_config_file: /tmp/stored/own/run/config/deepspeed.json
  zero3_init_flag: true
distributed_type: DEEPSPEED
machine_rank: 0
num_machines: 1
num_processes: 3
use_cpu: false
