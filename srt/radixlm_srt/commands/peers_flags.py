"""What to tell someone who gives a flag of vLLM's or SGLang's."""

# Each piece of advice, with the flags that get it.
_FLAGS_BY_ADVICE = {
    # The model
    "give the model with no flag before it": "--model --model-path",
    "use --tokenizer": "--tokenizer-path",
    "leave it out: the tokenizer is found from the model's files": "--tokenizer-mode",
    "use --revision, which holds for every file": "--tokenizer-revision --code-revision",
    "use --quantize. A quantised checkpoint needs no flag": "--quantization -q",
    "use --kv-dtype": "--kv-cache-dtype",
    "use --random-weights for dummy weights. Other formats are found from the files": (
        "--load-format"
    ),
    "set $HF_HUB_CACHE": "--download-dir",
    "edit a copy of the model's config.json": (
        "--hf-overrides --json-model-override-args --rope-scaling --rope-theta"
    ),
    "leave it out: the model's generation_config.json gives the defaults": (
        "--generation-config --override-generation-config --sampling-defaults"
    ),
    "use --lora NAME=PATH, once for each adapter": "--lora-modules --lora-paths",
    "use --max-loras: every loaded adapter may be in a batch": (
        "--max-cpu-loras --max-loras-per-batch --max-loaded-loras"
    ),
    "leave it out: --lora or --max-loras turns adapters on": (
        "--enable-lora --lora-target-modules --lora-backend --fully-sharded-loras"
    ),
    # Images
    "use --no-images": "--language-model-only",
    "use --image-hosts, with commas between them": "--allowed-media-domains",
    "leave it out: a model that takes images is served with them, unless --no-images is given": (
        "--enable-multimodal --limit-mm-per-prompt"
    ),
    # Devices
    "use --tp": "--tensor-parallel-size --tp-size -tp",
    "use --replicas": "--data-parallel-size --dp-size --dp -dp",
    "there is no such split. Use --tp, or --replicas": (
        "--pipeline-parallel-size --pp-size -pp --enable-expert-parallel --ep-size "
        "--enable-dp-attention --distributed-executor-backend --nnodes"
    ),
    "use --device cuda:N": "--base-gpu-id",
    # Memory and scheduling
    "use --context-length": "--max-model-len",
    "use --max-running": "--max-num-seqs --max-running-requests",
    "use --max-queue": "--max-queued-requests",
    "use --step-tokens": "--max-num-batched-tokens --chunked-prefill-size --max-prefill-tokens",
    "use --kv-tokens, which counts tokens": (
        "--max-total-tokens --num-gpu-blocks-override --kv-cache-memory-bytes"
    ),
    "use --memory-fraction, which is a share of what the weights leave, or --kv-tokens": (
        "--gpu-memory-utilization --mem-fraction-static"
    ),
    "use --host-kv-tokens, which counts tokens": (
        "--swap-space --kv-offloading-size --kv-offloading-backend --enable-hierarchical-cache "
        "--hicache-size --hicache-ratio"
    ),
    "weights cannot stay on the host. Use a quantised checkpoint, or --tp": "--cpu-offload-gb",
    "use --window-tokens, which counts tokens": "--swa-full-tokens-ratio",
    "use --state-slots": "--max-mamba-cache-size",
    "leave it out: the cache works by the token": "--block-size --page-size",
    "leave it out: requests go by priority, and then by their cached prefix": (
        "--scheduling-policy --schedule-policy --enable-priority-scheduling"
    ),
    # Techniques
    "use --no-cuda-graphs": "--enforce-eager --disable-cuda-graph --cuda-graph-backend-decode",
    "use --no-prefix-cache": "--no-enable-prefix-caching --disable-radix-cache",
    "use --no-overlap": "--disable-overlap-schedule --no-async-scheduling",
    "use --speculate K, which needs no second model": (
        "--speculative-config --speculative-algorithm --speculative-draft-model-path "
        "--speculative-num-draft-tokens --speculative-num-steps"
    ),
    "leave it out: this is always on": (
        "--enable-prefix-caching --enable-chunked-prefill --async-scheduling "
        "--enable-auto-tool-choice --enable-metrics --enable-cache-report "
        "--enable-prompt-tokens-details --enable-request-id-headers"
    ),
    "leave it out: the kernels are chosen for the card": (
        "--attention-backend --sampling-backend --grammar-backend --guided-decoding-backend "
        "--structured-outputs-config --compilation-config --enable-torch-compile "
        "--cuda-graph-max-bs"
    ),
    # Requests
    "leave it out: the format is found from the chat template. --reply-format overrides that": (
        "--tool-call-parser --reasoning-parser"
    ),
    "give each request its own seed": "--seed --random-seed",
    "give each request chat_template_kwargs": "--default-chat-template-kwargs",
    "leave it out: a request may ask for up to 20 alternatives": "--max-logprobs",
    "use --allow-origin, once for each origin": "--allowed-origins",
    # Training
    "use --weights-dir, which turns on the routes for sleep and for new weights": (
        "--enable-sleep-mode --enable-memory-saver"
    ),
    "give each request processed_logprobs": "--logprobs-mode",
    # Batches
    "give the input after the model, with no flag before it": "--input-file -i",
    "use -o": "--output-file",
    # Operating
    "use --drain-seconds": "--shutdown-timeout",
    "use --profile-dir": "--profiler-config",
    "use --log-level": "--uvicorn-log-level --log-level-http",
    "use --access-log. No prompt is ever logged": "--enable-log-requests --log-requests",
    "leave it out: requests are logged only with --access-log": (
        "--disable-log-requests --disable-uvicorn-access-log"
    ),
    "use --quiet": "--disable-log-stats",
}

ADVICE = {flag: advice for advice, flags in _FLAGS_BY_ADVICE.items() for flag in flags.split()}
