"""Run language models of the Llama, Mistral, Qwen2 and Qwen3 families, from GGUF files or Hugging Face folders."""

from importlib.util import find_spec as _find_spec

from axfuse.graph.errors import Error as _Error

if not all(map(_find_spec, ("gguf", "huggingface_hub", "tokenizers"))):

    class _MissingExtra(_Error, ImportError):
        pass

    raise _MissingExtra('language models need a few more packages. Install them with: pip install "axfuse[llm]"')

from axfuse.llm._loading import load
from axfuse.llm._model import Answer, Chat, Model

__all__ = ["Answer", "Chat", "Model", "load"]
