# The best model we know how to make in a given time, or from a given number of tokens.
#
#   mlm-recipe train fast --train_files TEXT --max_seconds 300
#   mlm-recipe train fast --train_files TEXT --max_tokens 1e9
#
# The backbone is ModernBERT. Its shape, the batch and the rates are chosen from the budget, the
# corpus and, for a time budget, a probe of the hardware. Set any key to pin it. With no budget a run
# lasts ten minutes, or 40 epochs if those take less. The keys below are also the defaults.

attention_init: neighbours
embedding_init: counts
mlm_probability: 0.3
optim: muon
lr_scheduler_type: warmup_stable_decay
