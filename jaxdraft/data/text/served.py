"""Holds our tokens against what a log says that its server saw."""

from jaxdraft.data.example import Sample
from jaxdraft.data.text.chat import Chat
from jaxdraft.data.text.conversation import Conversation
from jaxdraft.errors import BadSample

_COMPARED = 40  # characters of a logged reply that must be in the text of its ids


def served_ids(chat: Chat, conversation: Conversation, regenerate: bool) -> Sample | None:
    """The log's ids of the last reply and its prompt, unless they are another tokenizer's."""
    if not (served := conversation.served):
        return None
    reply = conversation.turns[-1]
    words = "".join((reply.calls[0].name if reply.calls else reply.content or reply.reasoning).split())
    is_known = served.token_ids.max() < len(chat.tokenizer)
    text = chat.tokenizer.decode(served.token_ids[served.loss_mask].tolist()) if is_known else ""
    if is_known and words[:_COMPARED] in "".join(text.split()):
        return served
    if regenerate:
        return None
    mend = "if another model wrote it, give --regenerate"
    if not is_known or len(words) >= _COMPARED:
        raise BadSample(f"with the target's tokenizer, its token ids do not give its reply; {mend}")
    # A short text may stand in for one that was removed from the log.
    chat.say(f"a log's token ids are taken, though they do not give its short reply; {mend}")
    return served


def has_another_length(chat: Chat, conversation: Conversation, length: int) -> bool:
    """Whether the log counts other than these tokens in the prompt."""
    if differs := conversation.served_length not in (0, length):
        chat.say(
            f"a prompt has {length:,} tokens here, and {conversation.served_length:,} by its log's `usage`. "
            "Unless another model served it, give the server's --chat-template and --chat-template-kwargs, "
            "or log the ids with vLLM's return_token_ids",
            topic="usage",
        )
    return differs
