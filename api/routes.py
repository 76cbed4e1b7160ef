"""The routes that run the model, each with its body and a summary. Batch files name them too."""

from typing import Any

from jaxllm.api.jobs.bodies import GeneratingBody
from jaxllm.api.protocols.chat import ChatBody
from jaxllm.api.protocols.completions import CompletionBody, GenerateBody
from jaxllm.api.protocols.embeddings import CohereEmbedBody, EmbeddingsBody
from jaxllm.api.protocols.messages import MessagesBody
from jaxllm.api.protocols.pooling import PoolingBody
from jaxllm.api.protocols.responses import ResponseBody
from jaxllm.api.protocols.scores import ClassifyBody, RerankBody, ScoreBody

GENERATING: dict[str, tuple[type[GeneratingBody], str]] = {
    "/v1/chat/completions": (ChatBody, "Reply to a chat."),
    "/v1/completions": (CompletionBody, "Continue prompts."),
    "/v1/responses": (ResponseBody, "Reply as OpenAI's Responses API does."),
    "/v1/messages": (MessagesBody, "Reply as Anthropic's Messages API does."),
    "/generate": (GenerateBody, "One text in, and one out."),
}
POOLING: dict[str, tuple[type[PoolingBody[Any]], str]] = {
    "/v1/embeddings": (EmbeddingsBody, "Embed texts."),
    "/v2/embed": (CohereEmbedBody, "Embed texts, as Cohere's API does."),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), (RerankBody, "Rank documents.")),
    **dict.fromkeys(("/score", "/v1/score"), (ScoreBody, "Score pairs of texts.")),
    "/classify": (ClassifyBody, "Classify texts, or get their rewards."),
}
