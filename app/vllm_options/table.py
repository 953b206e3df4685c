"""The arguments of vLLM 0.36 that are no option of nybble, and older ones that model cards still show.

A name with a dot is a key of that argument's JSON. An option of nybble's own comes before any entry here, so a new
feature needs only its option: then delete its entry.
"""

SHORT_FORMS = {
    "-q": "quantization",
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-dpl": "data_parallel_size_local",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-dpn": "data_parallel_rank",
    "-dpr": "data_parallel_start_rank",
    "-dpa": "data_parallel_address",
    "-dpp": "data_parallel_rpc_port",
    "-dpb": "data_parallel_backend",
    "-dph": "data_parallel_hybrid_lb",
    "-dpe": "data_parallel_external_lb",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-n": "nnodes",
    "-r": "node_rank",
    "-ep": "enable_expert_parallel",
    "-asc": "api_server_count",
    "-sc": "speculative_config",
    "-cc": "compilation_config",
    "-ac": "attention_config",
    "-dc": "diffusion_config",
    "-O": "optimization_level",
}

# Each has the effect of this option of ours. `translation._as_own` adapts the values that differ.
RENAMED = {
    "device": "backend",
    "device_memory_utilization": "gpu_memory_utilization",
    "kv_cache_memory_bytes": "kv_cache_memory",
    "num_gpu_blocks_override": "num_blocks",
    "max_num_queued_reqs": "max_queued_requests",
    "override_pooler_config": "pooler_config",
    "rope_scaling": "hf_overrides",
    "rope_theta": "hf_overrides",
    "attention_config.backend": "attention_backend",
    "structured_outputs_config.reasoning_parser": "reasoning_parser",
    "speculative_config.model": "speculative_model",
    "speculative_config.num_speculative_tokens": "num_speculative_tokens",
    "spec_model": "speculative_model",
    "spec_tokens": "num_speculative_tokens",
}

# The methods of --speculative-config, and the --speculative-model that each means if no model is named.
DRAFT_METHODS = {
    **dict.fromkeys(("ngram", "ngram_gpu"), "ngram"),
    **dict.fromkeys(
        ("mtp", "deepseek_mtp", "glm4_moe_lite_mtp", "nemotron_h_mtp", "qwen3_next_mtp", "qwen3_5_mtp"), "mtp"
    ),
    **dict.fromkeys(("draft_model", "eagle3", "gemma4_mtp")),
}

# Why an argument is refused, and what to do instead. `name=a|b` lists the values that ask for what nybble does anyway.
# A name alone is refused whenever it is set.
LIMITS = {
    "nybble runs a model on one device. Use a quantized checkpoint or --quantization int4 to make it fit, or run a "
    "server for each GPU behind a router": """
        tensor_parallel_size=1 pipeline_parallel_size=1 data_parallel_size=1 data_parallel_size_local=1 nnodes=1
        decode_context_parallel_size=1 prefill_context_parallel_size=1 data_parallel_rank=0 node_rank=0
        data_parallel_start_rank=0 data_parallel_hybrid_lb data_parallel_external_lb headless enable_elastic_ep
        data_parallel_multi_port_external_lb headless_client_handshake_address distributed_executor_backend=mp|uni
        worker_use_ray engine_use_ray ray_workers_use_nsight enable_fault_tolerance fault_tolerance_config
        speculative_draft_tensor_parallel_size=1 speculative_config.draft_tensor_parallel_size=1
        kv_transfer_config ec_transfer_config ec_manager_config model_share_config weight_transfer_config tokens_only
        enable_scale_out enable_prompt_token_ids""",
    "nybble takes the first GPU that it sees. Choose it with CUDA_VISIBLE_DEVICES": "device_ids=0",
    "nybble does not bind its threads. Start it under numactl": "numa_bind numa_bind_nodes numa_bind_cpus",
    "nybble applies the whole of a LoRA adapter to a model's text layers, or refuses it. Leave the option out, and see "
    "docs/adapters.md for the kinds that it merges": """
        max_expert_lora_rank lora_dtype=auto enable_tower_connector_lora lora_target_modules default_mm_loras
        enable_mixed_moe_lora_format enable_moe_shared_loras max_lora_cls_labels lora_extra_vocab_size=0|256
        enable_lora_bias enable_prompt_adapter prompt_adapters qlora_adapter_name_or_path""",
    "nybble drafts with n-grams, an MTP layer, an EAGLE-3 head, Gemma 4's assistant or a smaller model. Leave the "
    "option out, or use --speculative-model ngram": f"""
        speculative_config.method={"|".join(DRAFT_METHODS)} spec_method={"|".join(DRAFT_METHODS)}
        speculative_config.parallel_drafting speculative_config.rejection_sample_method=standard""",
    "a draft model runs as stored, or is quantized like its target. Give a folder that holds the version you want": """
        speculative_config.quantization speculative_config.revision speculative_config.subfolder
        speculative_config.kv_cache_dtype=auto speculative_model_quantization""",
    "nybble chooses what to offload, experts first. Leave the option out, and give an amount with --cpu-offload-gb": """
        cpu_offload_params offload_backend=auto offload_group_size=0 offload_num_in_group=1
        offload_prefetch_step=1 offload_params""",
    "only preempted requests leave the KV cache for host memory. --swap-space sizes that, and --prefix-cache-dir keeps "
    "prompts on disk": """
        kv_offloading_size=0 kv_offloading_backend=native""",
    "nybble takes images, and no video, sound or embeddings of them. Leave the option out": """
        enable_mm_embeds media_io_kwargs
        mm_encoder_only interleave_mm_strings video_pruning_rate video_pruning_method trust_request_mm_kwargs
        mm_tensor_refs_config""",
    "nybble generates text token by token, and makes embeddings and scores. Use another server for other tasks": """
        task=auto|generate|embed|embedding|score|classify diffusion_config""",
    "nybble runs its own and transformers' model code, and no plugins. Leave the option out": """
        model_class_overrides code_revision logits_processors logits_processor_pattern
        io_processor_plugin tool_parser_plugin reasoning_parser_plugin middleware scheduler_cls worker_cls=auto
        worker_extension_cls engram_config""",
    "nybble reads Hugging Face's layout and GGUF, and finds the format itself. Leave the option out": """
        load_format=auto|hf|safetensors|fastsafetensors|instanttensor|runai_streamer|pt|mistral|gguf|bitsandbytes
        config_format=auto|hf|mistral tokenizer_mode=auto|hf|slow|mistral skip_tokenizer_init""",
    "the config comes from the model, a GGUF file's too. Change it with --hf-overrides": "hf_config_path",
    "nybble takes the token from HF_TOKEN, or from `hf auth login`": "hf_token",
    "--quantization takes a name and no settings. `nybble quantize` has those": "quantization_config",
    "every layer keeps its own window, and its cache in the type of --kv-cache-dtype. Leave the option out": """
        disable_sliding_window kv_cache_dtype_skip_layers calculate_kv_scales=true""",
    "nybble keeps recurrent states in float32. Leave the option out": """
        mamba_cache_dtype=auto|float32 mamba_ssm_cache_dtype=auto|float32 enable_mamba_cache_stochastic_rounding""",
    "nybble always cuts a long prompt into chunks. Raise --max-num-batched-tokens for longer ones": """
        enable_chunked_prefill=true""",
    "nybble serves requests in order of arrival. Leave the option out": "scheduling_policy=fcfs",
    "nybble's limits are --max-num-seqs, --max-num-batched-tokens and --max-queued-requests. Use those": """
        max_num_active_seqs max_num_scheduled_tokens max_num_queued_tokens max_tokenize_tokens""",
    "a request may ask for up to 20 logprobs, which are the model's own. Leave the option out": """
        max_logprobs=20 logprobs_mode=raw_logprobs""",
    "nybble's sampler has no such step. A request can bar tokens with logit_bias": """
        masked_token_ids watermark_config enable_trace_replay""",
    "nybble finds tool calls and reasoning by the chat template, and always parses them. Leave the option out": """
        enable_auto_tool_choice=true enable_reasoning=true exclude_tools_when_tool_choice_none=true reasoning_config
        chat_template_content_format=auto|string|openai reasoning_effort_map anthropic_disabled_thinking_effort=auto
        chat_template_config""",
    "nybble runs no tools itself. Let the client run them": "tool_server",
    "each request says how its output is constrained, by its schema and `strict`. Leave the option out": """
        tool_strict_level structured_outputs_config.disable_any_whitespace guided_decoding_disable_any_whitespace
        structured_outputs_config.disable_additional_properties guided_decoding_disable_additional_properties
        structured_outputs_config.enable_in_reasoning""",
    "a request holds text or token ids, and no template or embeddings. Leave the option out": """
        trust_request_chat_template enable_prompt_embeds""",
    "nybble's replies have no such setting. Leave the option out": """
        enable_prompt_tokens_details=true enable_tokenizer_info_endpoint=true response_role=assistant
        return_tokens_as_token_ids return_sampling_mask enable_return_routed_experts aux_output_config
        enable_per_request_metrics per_request_spec_decode_metrics=none fingerprint_mode=none fingerprint_value
        enable_request_id_headers sse_keep_alive_interval=0""",
    "a client asks for a stream's usage, in stream_options. Leave the option out": "enable_force_include_usage",
    "nybble has no routes for sleep. --idle-unload frees the memory of an idle model": """
        enable_sleep_mode sleep_mode_backend sleep_mode_offload_cudagraph sleep_preserve_parameter_names
        checkpoint_prepare_on_startup""",
    "nybble speaks plain HTTP on --host and --port. Put a reverse proxy in front of it": """
        ssl_keyfile ssl_certfile ssl_ca_certs ssl_cert_reqs=0 ssl_ciphers enable_ssl_refresh uds root_path grpc
        grpc_port""",
    "a page in --allowed-origins may send any method and header, and no cookies. Leave the option out": """
        allow_credentials allowed_methods=["*"] allowed_headers=["*"]""",
    "nybble's logs hold no requests, and it exports no traces or events. /metrics and /stats have its figures": """
        disable_log_requests=true disable_log_stats=true disable_uvicorn_access_log=true enable_log_requests
        enable_log_outputs otlp_traces_endpoint collect_detailed_traces kv_events_config ec_events_config
        profiler_config kv_cache_metrics cudagraph_metrics enable_mfu_metrics custom_histogram_buckets
        enable_server_load_tracking enable_layerwise_nvtx_tracing enable_logging_iteration_details""",
    "nybble describes its API only at /openapi.json. Leave the option out": "enable_offline_docs",
}

# These tune parts of vLLM that nybble does not have, and decide no answer. Any value is accepted.
TUNING_SWITCHES = """
    fully_sharded_loras specialize_active_lora enable_lora_embedding_modules lora_split_k_reduction
    enable_expert_parallel enable_eplb enable_ep_weight_filter enable_dbo enable_hc_sp enable_batch_sharded_sampling
    dcp_q_replicate disable_custom_all_reduce disable_nccl_for_dp_synchronization enable_nccl_comm_suspend
    enable_shm_tensor_arena enable_cumem_allocator enable_extensible_kv_cache disable_hybrid_kv_cache_manager
    kv_sharing_fast_prefill swa_bounded_replay enable_mamba_shared_prefix_checkpoint use_replayssm disable_cascade_attn
    use_v2_block_manager long_prefill_token_threshold_adaptive scheduler_reserve_full_isl enable_prefill_hold
    disable_async_output_proc multi_step_stream_outputs disable_frontend_multiprocessing enable_flashinfer_autotune
    monokernel use_fp64_gumbel allow_deprecated_quantization use_tqdm_on_load release_weight_page_cache
    shuffle_safetensors_files skip_mm_profiling disable_chunked_mm_input disable_mm_preprocessor_cache
    mm_device_do_normalize mm_encoder_fp8_scale_save_every_wrap enable_flash_late_interaction cohere_is_reasoning_model
    disable_fastapi_docs log_error_stack enable_log_deltas aggregate_engine_logging jit_monitor_verbose
    fail_on_environ_validation guided_decoding_disable_fallback
"""
TUNING_VALUES = """
    max_cpu_loras
    compilation_config optimization_level performance_mode kernel_config attention_config additional_config
    max_cudagraph_capture_size max_seq_len_to_capture max_context_len_to_capture ir_op_priority moe_backend
    linear_backend sparse_indexer_topk_backend gdn_prefill_backend kda_prefill_backend kda_decode_backend
    mamba_backend mamba_ssu_algorithm mamba_prefill_backend mamba_cache_philox_rounds mamba_cache_mode mamba_block_size
    replayssm_buffer_len prefix_caching_hash_algo prefix_cache_retention_interval prefix_match_unit
    quantization_param_path guided_decoding_backend structured_outputs_config.backend
    stream_interval num_scheduler_steps async_scheduling_depth scheduler_delay_factor watermark num_lookahead_slots
    long_prefill_token_threshold max_num_partial_prefills max_long_partial_prefills prefill_schedule_interval
    prefill_hold_ttft_weight prefill_hold_max_wait cache_aware_admission_window cache_aware_admission_threshold
    max_num_inflight_kv_loads max_async_kv_loads_per_step pp_microbatch_min_tokens
    ngram_prompt_lookup_max ngram_prompt_lookup_min speculative_max_model_len speculative_disable_by_batch_size
    speculative_config.prompt_lookup_max speculative_config.prompt_lookup_min speculative_config.max_model_len
    speculative_config.enforce_eager speculative_config.moe_backend speculative_config.attention_backend
    speculative_config.disable_by_batch_size speculative_config.disable_padded_drafter_batch
    speculative_config.num_speculative_tokens_per_batch_size
    safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size pt_load_map_location
    model_loader_extra_config max_parallel_loading_workers api_server_count renderer_num_workers tokenizer_pool_size
    master_addr master_port distributed_timeout_seconds cpu_distributed_timeout_seconds dcp_comm_backend
    dcp_kv_cache_interleave_size cp_kv_cache_interleave_size data_parallel_address data_parallel_rpc_port
    data_parallel_backend data_parallel_supervisor_port data_parallel_coordinator_startup_timeout_seconds
    dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s dp_supervisor_probe_failure_threshold dp_sync_interval
    all2all_backend all2all_timeout_seconds ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold
    dbo_schedule eplb_config expert_placement_strategy elastic_ep_max_dp_size
    encoder_cache_size mm_processor_cache_gb mm_processor_cache_type mm_processor_device mm_hasher_algorithm
    mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name mm_tensor_ipc mm_ipc_gpu_memory_gb mm_encoder_tp_mode
    mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path
    mm_encoder_fp8_scale_save_margin
    uvicorn_log_level log_level logging_config max_log_len disable_access_log_for_endpoints jit_monitor_mode
    watchdog_config show_hidden_metrics_for_version kv_cache_metrics_sample h11_max_incomplete_event_size
    h11_max_header_count endpoint_plugin_stop_timeout cohere_format served_model_name
"""
TUNING_LISTS = "cudagraph_capture_sizes cuda_graph_sizes ignore_patterns"
