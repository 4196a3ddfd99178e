"""The names under which data sets and loggers keep the parts of a conversation."""

CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "question", "instruction", "query", "problem", "input")
ANSWERS = ("completion", "response", "output", "solution", "answer")
MASKS = ("loss_mask", "assistant_masks", "completion_mask", "labels")
SYSTEMS = ("system", "system_prompt", "instructions")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
# Fields of a chat request that vLLM hands to the template.
VARIABLES = ("reasoning_effort", "enable_thinking", "documents", "tool_choice", "response_format")
TOOLS = ("tools", "functions")
STOPS = ("stop", "stop_sequences")

REQUESTS = ("request", "request_body", "body", "params")
RESPONSES = ("response", "response_body", "result")
# Where a logger keeps the rest of a request, beside its messages.
PARAMETERS = ("model_parameters", "modelparameters", "proxy_server_request")
# Where a span keeps its attributes, and the first steps of the names of those that describe a model's call.
ATTRIBUTES = ("attributes", "spanattributes", "span_attributes", "tags")
NAMESPACES = ("gen_ai", "llm")
TRACE_IDS = ("trace_id", "traceid")
