"""The common flags of llama-server and `ollama run`. They are not accepted, but their error names our way."""

ADVICE = {
    "-m -hf -hfr --hf-repo -hff --hf-file": "Give the model first, with no flag: FILE.gguf or owner/repo:Q4_K_M",
    "-c --ctx-size": "Use --max-model-len, which is for each request",
    "-ngl --gpu-layers --n-gpu-layers": (
        "Leave it out: all layers that fit run on the GPU. --cpu-offload-gb keeps more off it, and --backend cpu all"
    ),
    "-cmoe --cpu-moe -ncmoe --n-cpu-moe -ot --override-tensor": (
        "Leave it out: experts that do not fit go to host memory by themselves. --cpu-offload-gb sets how much does"
    ),
    "--jinja -fa --flash-attn -cb --cont-batching --metrics --reasoning-format": "Leave it out: nybble needs none",
    "--mlock --no-mmap": "Leave it out: nybble reads the weights into its own memory",
    "-t": "Use --threads",
    "-np --parallel": "Use --max-num-seqs",
    "-b --batch-size -ub": "Use --max-num-batched-tokens",
    "-ctk -ctv --cache-type-k --cache-type-v": "Use --kv-cache-dtype: int8 is like q8_0, and int4 like q4_0",
    "-a --alias": "Use --served-model-name",
    "-md --model-draft": "Use --speculative-model",
    "--draft --draft-max": "Use --num-speculative-tokens",
    "--chat-template-file": "Use --chat-template",
    "--chat-template-kwargs --think": "Use --default-chat-template-kwargs '{\"enable_thinking\": false}'",
    "--temp --top-k --top-p --min-p --repeat-penalty --presence-penalty --n-predict": (
        'Set defaults with --override-generation-config \'{"temperature": 0.7, "max_new_tokens": 512}\''
    ),
    "--lora --lora-scaled": "Use --lora-modules NAME=FILE.gguf, and give that name as a request's model",
    "--no-webui": "Use --no-ui",
    "--keepalive": "Use --idle-unload, in seconds",
    "--no-mmproj": "Use --language-model-only",
    "-mm": "Use --mmproj",
    "--image-min-tokens --image-max-tokens": "Use --mm-processor-kwargs",
}
ADVICE_BY_FLAG = {name: advice for names, advice in ADVICE.items() for name in names.split()}
