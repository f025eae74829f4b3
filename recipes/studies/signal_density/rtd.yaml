# Replaced-token detection, on the same backbone and compute as the two recipes beside it.
#
#   make study-signal-density

recipe_version: 1
objective: rtd
model_type: bert
model_config: {num_hidden_layers: 2, hidden_size: 128}
softmax_candidates: 512
global_batch_size: 16
max_flops: 6e12
eval_steps: 0.25
