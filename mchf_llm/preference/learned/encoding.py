"""Tokenization of a prompt and its completions for the preference models that mchf-llm trains."""

from transformers import PreTrainedTokenizerBase

from mchf_llm.data.chat import encode_prompts
from mchf_llm.data.records import Prompt, as_text
from mchf_llm.data.template_date import pin_template_date
from mchf_llm.errors import InputError
from mchf_llm.policy.chat_template import TemplateOptions
from mchf_llm.preference.tokenizer import JUDGE_TEMPLATE_DATE
from mchf_llm.preference.truncation import EncodedText, Truncator


def encode_text_pair(tokenizer: PreTrainedTokenizerBase, prompt: Prompt, completion: str) -> EncodedText:
    """Encode in the tokenizer's text-pair format, with one span that covers all tokens."""
    pair = tokenizer([as_text(prompt)], [completion], verbose=False)
    [ids], [token_type_ids] = pair["input_ids"], pair.get("token_type_ids", [None])
    return EncodedText(ids, [(0, len(ids))], token_type_ids)


class TextEncoder(Truncator):
    """Each completion has one span: its last token for a decoder, or all of its tokens for an encoder."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, is_decoder: bool, max_length: int) -> None:
        super().__init__(tokenizer, max_length)
        self.is_decoder = is_decoder

    def configure_chat_template(self, options: TemplateOptions) -> None:
        if any(options) and not self.is_decoder:
            name = "chat_template_path" if options.template else "chat_template_kwargs"
            raise InputError(f"{name} is set, but the backbone is an encoder, which uses no chat template; remove it")
        self.tokenizer = options.configure_tokenizer(self.tokenizer)
        if options.template:
            self.tokenizer = pin_template_date(self.tokenizer, JUDGE_TEMPLATE_DATE)

    def encode(self, prompt: Prompt, *completions: str) -> EncodedText:
        return self.encode_truncated(self.encode_untruncated, prompt, *completions)

    def encode_untruncated(self, prompt: Prompt, *completions: str) -> EncodedText:
        """Encode one completion, or two for a cross-encoder, without truncation."""
        return (
            self._encode_for_decoder(prompt, *completions)
            if self.is_decoder
            else self._encode_for_encoder(prompt, *completions)
        )

    def _encode_for_decoder(self, prompt: Prompt, *completions: str) -> EncodedText:
        # A stored preference model must get the format that it was trained on.
        ids, spans = list(encode_prompts(self.tokenizer, [prompt], detects_rendered=False)[0]), []
        eos_ids = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        for completion_ids in self.tokenizer(list(completions), add_special_tokens=False, verbose=False)["input_ids"]:
            ids += completion_ids + eos_ids
            spans.append((len(ids) - 1, len(ids)))
        return EncodedText(ids, spans)

    def _encode_for_encoder(self, prompt: Prompt, first: str, second: str | None = None) -> EncodedText:
        first_pair = encode_text_pair(self.tokenizer, prompt, first)
        if second is None:
            return first_pair
        # The second completion gets the same separator token and token type as the first.
        prompt_length = len(encode_text_pair(self.tokenizer, prompt, "").ids) - 1
        second_pair = encode_text_pair(self.tokenizer, prompt, second)
        ids = first_pair.ids + second_pair.ids[prompt_length:]
        token_type_ids = (
            first_pair.token_type_ids + second_pair.token_type_ids[prompt_length:]
            if first_pair.token_type_ids and second_pair.token_type_ids
            else None
        )
        return EncodedText(ids, [(prompt_length, len(first_pair.ids)), (len(first_pair.ids), len(ids))], token_type_ids)
