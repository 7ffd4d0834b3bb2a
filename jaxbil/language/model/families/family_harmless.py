"""Settings in a Hugging Face config that leave the model's function alone. Any other unknown one is refused."""

import re

from jaxbil.storage.options import Options

_BOOKKEEPING = (
    *("_name_or_path", "name_or_path", "_commit_hash", "_from_model_config", "transformers_version", "dtype"),
    *("torch_dtype", "use_bfloat16", "tokenizer_class", "task_specific_params", "finetuning_task", "prefix"),
    *("id2label", "label2id", "num_labels", "_num_labels", "problem_type", "transformers.js_config"),
    *("is_llama_config", "is_decoder"),
)
_TRAINING = ("initializer_range", "gradient_checkpointing", "pretraining_tp", "neftune_noise_alpha")
_EXECUTION = (
    *("use_cache", "cache_implementation", "return_dict", "torchscript", "tf_legacy_loss", "output_past"),
    *("output_attentions", "output_hidden_states", "chunk_size_feed_forward", "tie_encoder_decoder"),
    *("attn_implementation", "_attn_implementation", "_attn_implementation_autoset", "_flash_attn_2_enabled"),
    "cross_attention_hidden_size",
)
_GENERATION = (
    *("max_length", "min_length", "max_new_tokens", "do_sample", "early_stopping", "num_beams", "num_beam_groups"),
    *("diversity_penalty", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "length_penalty"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids", "num_return_sequences"),
    *("output_scores", "return_dict_in_generate", "remove_invalid_values", "exponential_decay_length_penalty"),
    *("suppress_tokens", "begin_suppress_tokens"),
)
_PATTERN = re.compile(r"unsloth_.*|.*_token_ids?|.*dropout(_prob)?|.*_pdrop")
_HARMLESS = frozenset({*_BOOKKEEPING, *_TRAINING, *_EXECUTION, *_GENERATION})


def refuse_unknown(options: Options) -> None:
    options.refuse_unknown(_HARMLESS.union(filter(_PATTERN.fullmatch, options.unread())))
