# Converted by `zlaunch init --from`. What became of each key is listed at the end.
# Such a config names no model or data, so these are samples. Relative paths start at the working directory.
task: $task
model: $model
data: $data
output: $output

# Every weight trains. For a LoRA, add:
# lora:
#   rank: 16

