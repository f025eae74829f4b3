# Varies pair_task over none, nsp and sop. Each pair head is also scored on the other task.
#
#   make study-pair-task

model_type: bert
model_config: {num_hidden_layers: 2, hidden_size: 128}
softmax_candidates: 512
global_batch_size: 16
max_tokens: 6e6
