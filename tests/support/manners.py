"""How each template's model writes a reply, set down by reading the template. No code of jaxdraft is used."""

import json
from dataclasses import dataclass, field

from tests.support.paths import ROOT

REAL_TEMPLATES = ROOT.parent / "shared" / "models" / "templates"
EOS = "<|end_of_text|>"


@dataclass(frozen=True)
class Reply:
    reasoning: str = ""
    text: str = ""
    ports: tuple[str, ...] = ()  # Each is the argument of one call of `tide`.
    first_call: int = 0


@dataclass(frozen=True)
class Manner:
    """In the patterns, WHY is the reasoning; #ARGS, PORT and #ID are of one call; CALLS are all calls."""

    end: str
    call: str | None = None  # None if the template cannot show one
    thought: str | None = None  # what follows a thinking prompt, up to the answer; None if it has no frame
    no_thought: str = ""  # the same in a reply without reasoning
    on: dict = field(default_factory=dict)
    off: dict | None = None
    calls: str = "CALLS"
    call_end: str | None = None
    call_id: str = "call_number_{}"
    text_of_call: str = "before"  # or after, dropped, reasoning
    parallel: bool = True
    lone_results: bool = True
    counts_results: bool = False  # It opens a reply only once each call has its result.
    thought_of_call: str | None = None
    after_result: tuple[str, str] | None = None  # `thought` and `no_thought`, where they differ there
    shows_spacing: bool = True

    def shows_calls(self, reply):
        return self.call is not None and (self.parallel or len(reply.ports) == 1)

    def shown(self, reply):
        """The reply after the documented fallbacks."""
        why, text, ports = reply.reasoning, reply.text, reply.ports
        if ports and not self.shows_calls(reply):
            lines = [json.dumps({"name": "tide", "arguments": {"port": port}}) for port in ports]
            text, ports = "\n".join([text, *lines]).strip(), ()
        if why and self.thought is None:
            why = ""
        if ports and why and text and self.text_of_call == "reasoning":
            why, text = f"{why}\n\n{text}", ""
        return Reply(why, text, ports, reply.first_call)

    def written(self, reply, thinking, follows_result):
        """What the model writes after its prompt."""
        reply = self.shown(reply)
        why, text = reply.reasoning, reply.text
        thought, no_thought = (follows_result and self.after_result) or (self.thought, self.no_thought)
        if reply.ports and self.text_of_call == "reasoning":
            why, text, thought, no_thought = why or text, "", self.thought_of_call, ""
        head = (thought.replace("WHY", why) if why else no_thought) if thinking else ""
        if not reply.ports:
            return head + text + self.end
        each = (
            self.call.replace("#ARGS", json.dumps({"port": port}))
            .replace("PORT", port)
            .replace("#ID", self.call_id.format(number))
            for number, port in enumerate(reply.ports, reply.first_call)
        )
        calls = self.calls.replace("CALLS", "".join(each))
        body = {"before": text + calls, "after": calls + text}.get(self.text_of_call, calls)
        return head + body + (self.call_end or self.end)


_THINKING_OFF = {"enable_thinking": False}
_QWEN3 = Manner(
    "<|im_end|>",
    '<tool_call>{"name": "tide", "arguments": #ARGS}</tool_call>',
    "<think>\nWHY\n</think>\n\n",
    "<think>\n\n</think>\n\n",
    off=_THINKING_OFF,
)
_LLAMA = {"call": '{"name": "tide", "parameters": #ARGS}', "text_of_call": "dropped", "parallel": False}
_KIMI = {
    "end": "<|im_end|>",
    "call": "<|tool_call_begin|>#ID<|tool_call_argument_begin|>#ARGS<|tool_call_end|>",
    "thought": "WHY</think>",
    "no_thought": "</think>",
    "call_id": "functions.tide:{}",
}
_CHANNELS = {"text_of_call": "reasoning", "parallel": False, "lone_results": False}

OWN = {
    "chatml": Manner("<|im_end|>"),
    "llama3": Manner("<|eot_id|>", call_end="<|eom_id|>", **_LLAMA),
    "qwen3": _QWEN3,
    "kimi": Manner(**_KIMI),
    "always_open": Manner("<|halt|>", "<run>tide#ARGS</run>", "WHY\n</reason>\n\n", "\n</reason>\n\n"),
    "budget": Manner("<|halt|>", "<run>tide#ARGS</run>", "<my:mind>WHY</my:mind>\n", off={"budget": 0}),
    "calls_first": Manner(
        "<|done|>",
        "<|ask|>tide#ARGS",
        "<|aside>mind\nWHY\n<aside|>",
        on={"enable_thinking": True},
        off={},
        call_end="<|result|>",
        text_of_call="after",
    ),
    "channels": Manner(
        "<|out|>",
        " for tide<|say|>#ARGS",
        "<|on|>notes<|say|>WHY<|over|><|from|>me<|on|>reply<|say|>",
        "<|on|>reply<|say|>",
        call_end="<|run|>",
        thought_of_call="<|on|>notes<|say|>WHY<|over|><|from|>me",
        **_CHANNELS,
    ),
    "cutting": Manner(
        "<|stop|>",
        "<|call|>tide<|with|>#ARGS",
        "WHY[/MUSE]",
        "[/MUSE]",
        {"deep": True},
        {},
        shows_spacing=False,
    ),
    "next_role": Manner(
        "<|user|>", "<use>tide#ARGS</use>", "WHY</plan>", "</plan>", off=_THINKING_OFF, call_end="<|seen|>"
    ),
    "strict_ids": Manner(EOS, "[CALL]tide[ID]#ID#ARGS", call_id="call{:05}", text_of_call="dropped"),
    "switched": Manner(
        "<|stop|>", "<|call|>tide#ARGS", "WHY<|speak|>", "<|speak|>", {"deliberate": True}, {}
    ),
}


def _deepseek(text):
    """Its tags have full-width bars."""
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("~", "\N{LOWER ONE EIGHTH BLOCK}")


_DEEPSEEK = {
    "end": _deepseek("<|end~of~sentence|>"),
    "thought": "WHY</think>",
    "no_thought": "</think>",
    "on": {"thinking": True},
    "off": {},
}
_PARAMETER = "<function=tide><parameter=port>PORT</parameter></function>"

REAL = {
    "Deepseek-V3.1": Manner(
        call=_deepseek("<|tool~call~begin|>tide<|tool~sep|>#ARGS<|tool~call~end|>"),
        calls=_deepseek("<|tool~calls~begin|>CALLS<|tool~calls~end|>"),
        after_result=("<think>WHY</think>", ""),
        shows_spacing=False,
        **_DEEPSEEK,
    ),
    "deepseek-ai-DeepSeek-V3.2": Manner(
        call=_deepseek(
            '<|DSML|invoke name="tide"><|DSML|parameter name="port" string="true">PORT'
            "</|DSML|parameter></|DSML|invoke>"
        ),
        calls=_deepseek("<|DSML|function_calls>CALLS</|DSML|function_calls>"),
        counts_results=True,
        **_DEEPSEEK,
    ),
    "Kimi-K2.5": Manner(
        calls="<|tool_calls_section_begin|>CALLS<|tool_calls_section_end|>", off={"thinking": False}, **_KIMI
    ),
    "MiniMax-M2.5": Manner(
        "[e~[",
        '<invoke name="tide"><parameter name="port">PORT</parameter></invoke>',
        "WHY\n</think>\n\n",
        "\n</think>\n\n",
        calls="<minimax:tool_call>CALLS</minimax:tool_call>",
    ),
    "Mistral-Small-3.2-24B-Instruct-2506": Manner(
        EOS, "[TOOL_CALLS]tide[CALL_ID]#ID[ARGS]#ARGS", call_id="call{:05}", text_of_call="dropped"
    ),
    "glm-5": Manner(
        "<|user|>",
        "<tool_call>tide<arg_key>port</arg_key><arg_value>PORT</arg_value></tool_call>",
        "WHY</think>",
        "</think>",
        off=_THINKING_OFF,
        call_end="<|observation|>",
    ),
    "google-gemma-4-31B-it": Manner(
        "<turn|>",
        '<|tool_call>call:tide{port:<|"|>PORT<|"|>}<tool_call|>',
        "<|channel>thought\nWHY\n<channel|>",
        on={"enable_thinking": True},
        off={},
        call_end="<|tool_response>",
        text_of_call="after",
    ),
    "gptoss": Manner(
        "<|return|>",
        " to=functions.tide<|channel|>commentary json<|message|>#ARGS",
        "<|channel|>analysis<|message|>WHY<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|channel|>final<|message|>",
        call_end="<|call|>",
        thought_of_call="<|channel|>analysis<|message|>WHY<|end|><|start|>assistant",
        **_CHANNELS,
    ),
    "llama3_1": Manner("<|eot_id|>", **_LLAMA),
    "qwen3": _QWEN3,
    "qwen3_5_think": Manner(
        "<|im_end|>",
        f"<tool_call>{_PARAMETER}</tool_call>",
        "WHY\n</think>\n\n",
        "\n</think>\n\n",
        off=_THINKING_OFF,
    ),
    "seed-oss": Manner(
        "<seed:eos>",
        f"<seed:tool_call>{_PARAMETER}</seed:tool_call>",
        "<seed:think>WHY</seed:think>\n",
        off={"thinking_budget": 0},
    ),
}
