"""Small chat templates, each with the awkward habits of one model family, on a tokenizer of single bytes."""

from functools import cache

from tiny import SPECIAL, TEMPLATE, make_tokenizer

# Drops the reasoning of earlier exchanges, adds an empty block to the last, and has a thinking mode.
QWEN = """
{%- if tools %}{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- set ns = namespace(asked=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + '\\n' }}
  {%- if m.role == 'assistant' and loop.index0 > ns.asked and (loop.last or m.reasoning_content) %}
    {{- '<think>\\n' + m.reasoning_content | default('') + '\\n</think>\\n\\n' }}
  {%- endif %}
  {{- m.content }}
  {%- for call in m.tool_calls | default([]) %}
    {{- '<tool_call>' + call.function.name + ' ' + call.function.arguments | tojson + '</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\\n' }}
  {%- if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% else %}{{ OPENS }}{% endif %}
{%- endif %}"""
# Trims each message, writes the BOS itself, and shows nothing of calls.
LLAMA = """
{{- bos_token }}
{%- for m in messages %}{{ '<|head|>' + m.role + '<|body|>\\n\\n' + m.content | trim + '<|eot|>' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|head|>assistant<|body|>\\n\\n' }}{% endif %}"""
# Renames the assistant, refuses a system turn, and does not end a turn with the EOS.
GEMMA = """
{{- bos_token }}
{%- for m in messages %}
  {%- if m.role == 'system' %}{{ raise_exception('No system turn here') }}{% endif %}
  {{- '<turn>' + ('model' if m.role == 'assistant' else m.role) + '\\n' + m.content | trim + '<done>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<turn>model\\n' }}{% endif %}"""
# Has no generation prompt, moves the system prompt to the last user turn, and wants ids of nine characters.
MISTRAL = """
{{- bos_token }}
{%- set last = messages | selectattr('role', 'eq', 'user') | list | last %}
{%- for m in messages %}
  {%- if m.role == 'user' %}
    {{- '[INST]' + (messages[0].content + '\\n' if m is sameas last and messages[0].role == 'system' else '') }}
    {{- m.content + '[/INST]' }}
  {%- elif m.role == 'tool' %}{{ '[RESULT]' + m.tool_call_id + ' ' + m.content + '[/RESULT]' }}
  {%- elif m.role == 'assistant' %}
    {%- for call in m.tool_calls | default([]) %}
      {%- if call.id | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}
      {{- '[CALL]' + call.id + ' ' + call.function | tojson }}
    {%- endfor %}
    {{- m.content + eos_token }}
  {%- endif %}
{%- endfor %}"""
# Writes a turn as several channels, ends it in one of three ways, and shows only the first of several calls.
HARMONY = """
{%- for m in messages %}
  {%- if m.role != 'assistant' %}{{ '<|start|>' + m.role + '<|say|>' + m.content + '<|end|>' }}
  {%- elif m.tool_calls %}{% set call = m.tool_calls[0].function %}
    {{- '<|start|>assistant to=' + call.name + '<|say|>' + call.arguments | tojson + '<|call|>' }}
  {%- else %}
    {%- if loop.last and m.thinking %}{{ '<|start|>assistant analysis<|say|>' + m.thinking + '<|end|>' }}{% endif %}
    {{- '<|start|>assistant final<|say|>' + m.content + ('<|return|>' if loop.last else '<|end|>') }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant' }}{% endif %}"""
# Sees a call only beside null content, and takes its arguments as text.
DEEPSEEK = """
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + '\\n' }}
  {%- if m.content is not string %}
    {%- for call in m.tool_calls %}{{ call.function.name + ' ' + call.function.arguments }}{% endfor %}
  {%- else %}{{ m.content }}{% endif %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

FAMILIES = {
    "plain": (TEMPLATE, []),
    "qwen": (QWEN.replace("OPENS", "''"), ["<think>", "</think>"]),
    "qwen_opens": (QWEN.replace("OPENS", "'<think>\\n'"), ["<think>", "</think>"]),
    "inline": (TEMPLATE.replace("assistant\n", "assistant\n<think>\n"), ["<think>", "</think>"]),
    "llama": (LLAMA, ["<|head|>", "<|body|>", "<|eot|>"]),
    "gemma": (GEMMA, ["<turn>", "<done>"]),
    "mistral": (MISTRAL, ["[INST]", "[/INST]"]),
    "harmony": (HARMONY, ["<|start|>", "<|say|>", "<|end|>", "<|call|>", "<|return|>"]),
    "deepseek": (DEEPSEEK, []),
}


@cache
def tokenizer_of(family):
    template, markers = FAMILIES[family]
    tokenizer = make_tokenizer(template, [*SPECIAL, "<bos>", *markers])
    tokenizer.bos_token = "<bos>"
    return tokenizer
