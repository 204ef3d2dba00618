"""The vLLM plugin. vLLM calls `register` in each of its processes, through the entry point."""

import logging

logger = logging.getLogger("vllm.warpdecode")  # under vLLM's logger, to appear in its log


def register() -> None:
    try:
        from vllm import ModelRegistry
        from vllm.model_executor.custom_op import op_registry_oot

        from . import block, experts, models
    except (ImportError, AttributeError) as error:
        logger.warning("warpdecode is off, since this release of vLLM lacks what it extends: %s", error)
        return

    layers = experts.RoutedExperts, block.MoERunner
    if any(op_registry_oot.get(layer.__name__, layer) is not layer for layer in layers):
        logger.warning("warpdecode is off, since another plugin has replaced vLLM's MoE layers")
        return
    for layer in layers:
        if layer.__name__ not in op_registry_oot:
            layer.register_oot(layer)
    for architecture, entry in list(ModelRegistry.models.items()):
        name = getattr(entry, "class_name", "")
        if name in models.MODULES and entry.module_name == models.MODULES[name]:
            ModelRegistry.register_model(architecture, f"{models.__name__}:{name}")
