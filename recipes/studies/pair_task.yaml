# Varies pair_task over none, nsp and sop. Each pair head is also scored on the other task.
#
#   make study-pair-task
#
# A pair head learns from one label a sequence, so the sequences are short and many.

recipe_version: 1
model_type: bert
model_config: {num_hidden_layers: 2, hidden_size: 96}
mlm_probability: 0.15
softmax_candidates: 512
max_seq_length: 64
global_batch_size: 48
max_tokens: 4e6
max_eval_samples: 2048
eval_steps: 0.25
