"""The spellings of the tokens that end an answer."""

# After one of these, it is the user's or a tool's turn. Not `<|end|>`: gpt-oss writes it before its answer.
TURN_ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>"),  # Qwen, Llama 3
    *("<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
    *("<|return|>", "<|call|>"),  # gpt-oss
    "<|eot|>",  # Muse. Not its `<|eom|>`, which another message follows
)
# These mean it only to a model whose template writes them.
TEMPLATE_TURN_ENDS = (
    *TURN_ENDS,
    *("<|user|>", "<|observation|>"),  # GLM ends its turn by starting the next
    *("<SPECIAL_11>", "<SPECIAL_12>"),  # Nemotron-H, Nemotron Nano v2
    "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek
)
# Not `</s>`, which is HTML to Qwen and Gemma.
TEXT_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<eos>"),
    *("<EOT>", "\u2581<EOT>"),  # Code Llama
    *("<|EOT|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),  # DeepSeek
)
