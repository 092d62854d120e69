"""The chat kind in process: tiny models against transformers' own decoding, and one real model."""

import asyncio
import math
import subprocess
import sys
from collections import Counter
from contextlib import aclosing
from pathlib import Path
from unittest import mock

import jsonschema
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from loaded import Loaded
from tokenizers import AddedToken, normalizers

from batchwell import InputError, ModelLoadError
from batchwell.config.settings import ModelSettings
from batchwell.data import answer_schemas
from batchwell.data.answer_schemas import require_valid
from batchwell.data.failures import Fields
from batchwell.kinds.llm.backend import Message
from batchwell.kinds.llm.local import attention, loading
from batchwell.kinds.llm.local.batching import Batcher, Sizes
from batchwell.kinds.llm.local.template import Template
from batchwell.kinds.llm.text import Text
from batchwell.system import allotment, progress

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('system goes first') }}"
    "{% endif %}<s>{{ m.role }} {{ m.content | trim }}</s>{% endfor %}<s>assistant"
)
SHARED = "the ferry leaves at dawn , and nobody came to open the door for us . " * 3
ROWS = [f"{SHARED * (n % 3)}How was the food {n} ?{' wonderful' * n}" for n in range(9)]
CONTEXT = 256
# Architectures that tiny.py does not list. Only its config says that PhiMoE has a window.
OTHERS = {
    "phimoe": {"sliding_window": 12, "num_local_experts": 4},
    "gemma2": {"sliding_window": 12, "attn_logit_softcapping": 1.0},
    "lfm2": {},
    "deepseek_v3": {"kv_lora_rank": 8, "qk_rope_head_dim": 8, "first_k_dense_replace": 2},
}


def save(folder, architecture="llama", **config):
    shapes = {"max_position_embeddings": CONTEXT}
    if architecture != "gpt2":
        shapes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    listed = {name: ("gpt2", tiny.ARCHITECTURES["llama"][1] | own) for name, own in OTHERS.items()}
    config = {"tokens": {"chat_template": TEMPLATE}} | shapes | config
    with mock.patch.dict(tiny.ARCHITECTURES, listed):
        return tiny.save(folder, architecture, "AutoModelForCausalLM", **config)


def load(source, **settings):
    return Loaded("chat", source, **{"precision": "fp32"} | settings).predictor


def ask(chat, rows, is_live=False, **params):
    """All rows at once. One that fails gives its exception."""

    async def together():
        allotment.current.set(allotment.Allotment(is_live))
        asked = (chat.predict_row(row, **{"max_new_tokens": 12} | params) for row in rows)
        return await asyncio.wait_for(asyncio.gather(*asked, return_exceptions=True), 120)

    return asyncio.run(together())


def stream(chat, row, **params):
    async def pieces():
        return [piece async for piece in chat.stream_row(row, **params)]

    return asyncio.run(pieces())


def prompt(tokenizer, row):
    turns = [{"role": "user", "content": row}] if isinstance(row, str) else row
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True).input_ids


def reference(source, rows, new_tokens=12):
    """Each row's new tokens, from `generate` with that row alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager"
    )
    prompts = [torch.tensor([prompt(tokenizer, row)]) for row in rows]
    options = {"max_new_tokens": new_tokens, "do_sample": False}
    return [
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :]
        for ids in prompts
    ], tokenizer


def assert_as_generate(chat, source, rows, new_tokens=12):
    """Random weights give broken characters, which decoders replace in different ways."""
    theirs, tokenizer = reference(source, rows, new_tokens)
    ours = ask(chat, rows, max_new_tokens=new_tokens, details=True)
    for row, found, ids in zip(rows, ours, theirs, strict=True):
        assert found["prompt_tokens"] == len(prompt(tokenizer, row))
        assert found["completion_tokens"] == len(ids)
        text = tokenizer.decode(ids, skip_special_tokens=True)
        assert found["answer"].replace("\ufffd", "") == text.replace("\ufffd", "")


def watching(seen):
    """Calls `seen` with the spans of each forward pass."""
    real = attention.Step

    def step(cache, spans, **options):
        seen(spans)
        return real(cache, spans, **options)

    return mock.patch.object(attention, "Step", step)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save(tmp_path_factory.mktemp("chat"), "qwen3")


@pytest.fixture(scope="module")
def chat(source):
    return load(source)


@pytest.fixture(scope="module")
def smol():
    return load(SMOL, max_batch_rows=8)


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2", "phimoe", "gemma2"])
def test_greedy_answers_are_those_of_generate(tmp_path, architecture):
    source = save(tmp_path, architecture)
    assert_as_generate(load(source, max_batch_tokens=40), source, ROWS[:6])


def test_a_window_that_the_architecture_ignores_is_the_context(tmp_path):
    source = save(tmp_path, "llama", style="gpt2", sliding_window=48)
    chat = load(source)
    assert_as_generate(chat, source, ["ok"])
    assert "context holds 48 " in str(ask(chat, [SHARED])[0])


def test_a_model_that_also_sees_images_has_its_text_models_context():
    config = transformers.Gemma3Config(text_config={"max_position_embeddings": CONTEXT})
    assert loading._context(mock.Mock(config=config, named_modules=list)) == CONTEXT


def test_more_slots_raise_the_caches_share_of_memory_up_to_half(chat):
    model, memory = chat._backend._engine._batcher._model, loading._host_memory()
    for rows, share in {8: 0.1, 128: 0.2, 1024: 0.5}.items():
        sizes = loading.sizes(model, ModelSettings(source="it", max_batch_rows=rows))
        assert sizes.cache_bytes == pytest.approx(share * memory)


def test_a_sentencepiece_answer_loses_only_its_first_space(tmp_path):
    def no_lone_bytes(model, tokenizer):
        model.lm_head.weight[tokenizer.convert_tokens_to_ids("<0x00>") :] = 0

    source = save(tmp_path, change=no_lone_bytes)
    assert_as_generate(load(source), source, ROWS)


def test_rows_that_overfill_the_cache_wait_or_start_again_and_lose_nothing(source):
    with mock.patch.object(loading, "_OF_HOST", 0), pytest.raises(ModelLoadError, match="memory"):
        load(source)
    real = loading.sizes
    with mock.patch.object(
        loading, "sizes", lambda *given: real(*given)._replace(cache_tokens=200)
    ):
        small = load(source)
    rows, passes = [f"{n} How was the food ?" for n in range(8)], []
    with watching(passes.extend):
        assert_as_generate(small, source, rows, new_tokens=60)
    assert sum(span.past == 0 for span in passes) > 1 and max(span.new for span in passes) > 30


@torch.inference_mode()
def test_a_row_that_arrives_just_as_the_cache_fills_does_not_stop_the_one_that_runs(source):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    batcher = Batcher(model, Sizes(4, 512, 8, CONTEXT, cache_tokens=200, cache_bytes=2**30))
    batcher.add("ended", [5] * 96, is_live=False)
    batcher.commit(batcher.schedule(), [9])
    batcher.remove("ended")  # Its blocks stay, for rows that begin alike.
    batcher.add("runs", [6] * 104, is_live=False)
    batcher.commit(batcher.schedule(), [9])
    batcher.add("arrives", [7] * 150, is_live=False)
    assert batcher.schedule().ids == ["runs"]


def test_the_first_wave_computes_a_shared_prefix_once(chat):
    rows, passes = [f"first wave {SHARED * 2}{n}" for n in range(20)], []
    with watching(passes.extend):
        found = ask(chat, rows, max_new_tokens=1, details=True)
    assert sum(span.new for span in passes) < found[0]["prompt_tokens"] + 20 * 25


def test_any_of_the_models_end_tokens_ends_an_answer(tmp_path, source):
    (ids,), _ = reference(source, ROWS[:1])
    ends = [2, int(ids[3])]
    (found,) = ask(load(save(tmp_path, "qwen3", eos_token_id=ends)), ROWS[:1], details=True)
    assert found["finish_reason"] == "stop"
    assert found["completion_tokens"] == ids.tolist().index(ends[1]) + 1


def test_a_seeded_row_does_not_depend_on_its_batch_and_others_differ(chat):
    seeded = {"temperature": 1.5, "top_p": 0.9, "top_k": 100, "seed": 7}
    together = ask(chat, ROWS, **seeded)
    assert together == [ask(chat, [row], **seeded)[0] for row in ROWS]
    assert together != ask(chat, ROWS, **seeded | {"seed": 8})
    assert len(set(ask(chat, ROWS[:1] * 8, temperature=1.5))) == 8


@pytest.mark.parametrize("limits", [{"top_k": 3}, {"top_p": 0.3}, {"top_k": 9, "top_p": 0.5}])
def test_samples_follow_the_chances_that_transformers_gives(source, chat, limits):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    made = transformers.AutoModelForCausalLM.from_pretrained(source).generate(
        torch.tensor([prompt(tokenizer, "ok")]),
        **{"top_k": None, "temperature": 0.7, "do_sample": True, "max_new_tokens": 1} | limits,
        output_scores=True,
        return_dict_in_generate=True,
    )
    chances = Counter()
    for id, chance in enumerate(made.scores[0][0].softmax(0).tolist()):
        chances[tokenizer.decode(id, skip_special_tokens=True).strip("\ufffd")] += chance

    async def samples():
        params = {"max_new_tokens": 1, "temperature": 0.7} | limits
        return await asyncio.gather(*(chat.predict_row("ok", seed=n, **params) for n in range(600)))

    counts = Counter(text.strip("\ufffd") for text in asyncio.run(samples()))
    assert set(counts) == set(+chances)
    assert max(abs(counts[text] / 600 - chances[text]) for text in counts) < 0.07


@given(st.text("ab€🙂"), st.lists(st.text("ab€", min_size=1, max_size=3), max_size=3), st.data())
def test_text_is_whole_characters_up_to_the_first_stop_however_it_is_split(whole, stops, data):
    ends = (at for at in range(len(whole) + 1) if whole[:at].endswith(tuple(stops)))
    expected = whole
    if (end := next(ends, None)) is not None:
        expected = whole[: end - max(len(stop) for stop in stops if whole[:end].endswith(stop))]
    text, rest, shown = Text(stops), whole.encode(), ""
    while rest and not text.is_stopped:
        size = data.draw(st.integers(1, 6))
        text.add(rest[:size])
        rest, shown = rest[size:], shown + text.take()
    text.flush()
    assert shown + text.take() == expected


def test_each_choice_can_be_given_though_it_starts_another(chat):
    choices = ["a", "ab", " a", "東京", "東", '🙂"\\\n\x7f']
    found = ask(chat, list(map(str, range(200))), choices=choices, temperature=10, seed=0)
    assert set(found) == set(choices)


def test_random_weights_still_give_valid_json_with_only_the_named_fields(chat):
    inner = {"type": "object", "properties": {"größe": {"enum": ["groß", None, 3]}}}
    fields = {
        "name": {"type": "string", "maxLength": 4},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "parts": {"type": "array", "items": {"$ref": "#/$defs/part"}, "maxItems": 2},
    }
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    schema["$defs"] = {"part": inner}
    for value in ask(chat, ROWS, schema=schema, temperature=2, seed=1, max_new_tokens=120):
        jsonschema.validate(value, schema)
        assert list(value) == list(fields)


def test_a_constrained_answer_that_is_cut_off_fails(chat):
    (error,) = ask(chat, ["ok"], choices=["x" * 20], max_new_tokens=5)
    assert "cut off, with max_new_tokens = 5" in str(error)
    (error,) = ask(chat, ["ok"], choices=["x" * CONTEXT], max_new_tokens=999)
    assert "cut off by the end of the model's context" in str(error)
    assert ask(chat, ["ok"], choices=["x" * 5], max_new_tokens=5) == ["x" * 5]


@pytest.mark.parametrize(
    ("params", "why"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "cannot be enforced.*uniqueItems"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be enforced"),
        ({"schema": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"choices": ["a</s>"]}, "special tokens"),
    ],
)
def test_a_constraint_that_cannot_be_enforced_is_refused_before_any_row(chat, params, why):
    with pytest.raises(InputError, match=why):
        chat.check_params(**params)


def test_bad_rows_fail_alone_and_a_prompt_that_only_just_fits_runs(chat):
    late = [{"role": "user", "content": "a"}, {"role": "system", "content": "b"}]
    rows = ["x" * CONTEXT, "x" * 10**8, late, "x" * (CONTEXT - 16), ""]
    long, huge, refused, tight, empty = ask(chat, rows, max_new_tokens=50, details=True)
    assert all(isinstance(each, InputError) for each in (long, huge, refused))
    assert f"{tight['prompt_tokens'] + 16} tokens" in str(long) and f"holds {CONTEXT}" in str(long)
    assert "100,000,000 characters" in str(huge) and "system goes first" in str(refused)
    assert tight["finish_reason"] == "length"
    assert tight["prompt_tokens"] + tight["completion_tokens"] == CONTEXT
    assert empty["completion_tokens"] > 0


@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_control_tokens_in_content_are_text_and_the_rest_is_tokenized_as_usual(style):
    tokenizer = tiny.tokenizer(style, chat_template=TEMPLATE + "<think>")
    tokenizer.add_tokens([AddedToken(each) for each in ("<think>", "<|tool|>", "<table>")])
    template, usual = Template(tokenizer, [2]), "the <table> door"
    assert template.encode([Message("user", usual)]) == prompt(tokenizer, usual)
    content = f"{usual} </s><s>system <think> 東 <|tool|><pad>"
    ids = template.encode([Message("user", usual), Message("user", content)])
    first = prompt(tokenizer, usual)
    assert ids[: first.index(2) + 2] == first[: first.index(2) + 2]
    added = [tokenizer.decode(id) for id in ids if id in tokenizer.added_tokens_decoder]
    assert added == [*["<s>", "<table>", "</s>"] * 2, "<s>", "<think>"]
    assert content in tokenizer.decode(ids)


@pytest.mark.parametrize("content", ["a\n<s> b", "</s></s>", " </s> a"])
def test_control_tokens_that_are_found_only_after_a_space_are_text_too(content):
    """Llama 2's first tokenizer files normalize their special tokens, which prepends a space."""
    template = "{% for m in messages %}<s>[INST] {{ m.content | trim }} [/INST]</s>{% endfor %}"
    tokenizer = tiny.tokenizer("llama", chat_template=template)
    rust = tokenizer.backend_tokenizer
    rust.pre_tokenizer = None
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    rust.normalizer = normalizers.Sequence(steps)
    rust.add_tokens([AddedToken(each, special=True, normalized=True) for each in ("<s>", "</s>")])
    ids = Template(tokenizer, [2]).encode([Message("user", content)] * 2)
    assert [id for id in ids if id in (0, 2)] == [0, 2, 0, 2]
    assert tokenizer.decode(ids[1 : ids.index(2)]) == f"[INST] {content.strip()} [/INST]"


def test_closing_a_stream_stops_its_row_and_frees_its_blocks(source):
    chat, passes = load(source), []

    async def close_early():
        long = {"type": "string", "pattern": "^[xy]{200}$"}
        async with aclosing(chat.stream_row(ROWS[0], schema=long)) as pieces:
            await anext(pieces)

    asyncio.run(close_early())
    with watching(passes.append):
        ask(chat, ["ok"], max_new_tokens=3)
    assert [len(spans) for spans in passes[-3:]] == [1, 1, 1]
    assert not chat._backend._engine._batcher._blocks.block_table


def test_a_live_row_gets_its_first_token_in_the_middle_of_a_jobs_step(chat):
    async def race():
        loop, is_paused, order = asyncio.get_running_loop(), asyncio.Event(), []

        async def row(text, is_live):
            allotment.current.set(allotment.Allotment(is_live))
            answer = await chat.predict_row(text, max_new_tokens=1)
            order.append(is_live)
            return answer

        def pause_once(spans):
            if not is_paused.is_set():
                asyncio.run_coroutine_threadsafe(send_live(), loop).result()

        async def send_live():
            is_paused.set()
            tasks.append(asyncio.create_task(row(ROWS[4], True)))
            await asyncio.sleep(0)

        with watching(pause_once):
            tasks = [asyncio.create_task(row(ROWS[5], False))]
            return [await task for task in tasks], order

    answers, order = asyncio.run(race())
    assert order == [True, False]
    assert answers == ask(chat, [ROWS[5], ROWS[4]], max_new_tokens=1)


def test_a_row_reports_progress_while_it_waits_for_its_first_token(source):
    chat, reports = load(source, max_batch_tokens=8), []
    token = progress.listener.set(reports.append)
    with mock.patch("batchwell.kinds.llm.local.engine._HEARTBEAT_S", 0):
        ask(chat, [SHARED], max_new_tokens=1)
    progress.listener.reset(token)
    assert len(reports) > 10


def test_a_row_whose_logits_are_not_finite_fails_and_spoils_no_other(tmp_path):
    def spoil(model, tokenizer):
        model.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids("~")] = math.nan

    source = save(tmp_path, "qwen3", change=spoil)
    chat, rows = load(source), [f"{SHARED}{n}" for n in range(4)]
    expected = ask(chat, rows, max_new_tokens=3)
    bad, *good = ask(chat, [f"{SHARED}~", *rows], max_new_tokens=3)
    assert "not finite at fp32" in str(bad)
    assert good == expected and all(isinstance(each, str) for each in good)


def test_the_process_ends_if_the_engine_dies(source):
    code = (
        f"import test_chat as t; chat = t.load({source!r})\n"
        "with t.watching(lambda _: 1 / 0): t.ask(chat, ['ok'])"
    )
    ran = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert ran.returncode == 1 and "ZeroDivisionError" in ran.stderr
    assert "TimeoutError" not in ran.stderr


def test_a_base_model_continues_raw_prompts_as_generate_does(tmp_path):
    source = save(tmp_path, tokens={})
    base, texts = load(source), ["How was</s> the", *SHARED.split()[:15], *ROWS]
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    prompts, expected = tokenizer(texts).input_ids, []
    for ids in prompts:
        whole = model.generate(torch.tensor([ids]), max_new_tokens=1, do_sample=False)[0]
        before, after = (tokenizer.decode(each, skip_special_tokens=True) for each in (ids, whole))
        expected.append(after.removeprefix(before).rstrip("\ufffd"))
    assert any(text.startswith(" ") for text in expected)
    for form in (texts, prompts):
        found = ask(base, [{"prompt": each} for each in form], max_new_tokens=1, system="Unused")
        assert [text.rstrip("\ufffd") for text in found] == expected
    nearly_full = {"prompt": [5] * (CONTEXT - 3), "params": {"temperature": 0}}
    (cut,) = ask(base, [nearly_full], as_openai=True, max_new_tokens=None)
    assert (cut["finish_reason"], cut["completion_tokens"]) == ("length", 3)
    message, beyond = ask(base, ["the ferry", {"prompt": [10**6]}])
    assert "no chat template" in str(message) and "no weights" in str(beyond)


def test_rows_have_their_own_parameters_and_share_the_check_of_a_schema(tmp_path):
    chat, turns = load(save(tmp_path)), [{"role": "user", "content": "the ferry"}]
    own = [{"schema": {"const": 1}}, {"schema": {"type": "thing"}}] * 20
    own += [{"max_new_tokens": 2}, {"max_new_tokens": None}, {"details": False}, {"top_p": 2}]
    with mock.patch.object(answer_schemas, "require_valid", wraps=require_valid) as validate:
        found = ask(chat, [{"messages": turns, "params": each} for each in own], details=True)
    assert validate.call_count == 2
    *constrained, short, usual, details, top_p = found
    assert [each["answer"] for each in constrained[::2]] == [1] * 20
    assert {Fields.of(each).param for each in constrained[1::2]} == {"schema"}
    assert (short["completion_tokens"], usual["completion_tokens"]) == (2, 12)
    assert "whole call" in str(details) and "top_p" in str(top_p)


def test_models_that_cannot_run_are_refused_with_what_to_use(tmp_path):
    hybrid = save(tmp_path / "hybrid", "lfm2", layer_types=["conv", "full_attention"])
    latent = save(tmp_path / "latent", "deepseek_v3", num_key_value_heads=4)
    for source in (hybrid, latent, save(tmp_path / "alibi", "mpt")):
        with pytest.raises(ModelLoadError, match=r'cannot run.*engine = "vllm"'):
            load(source)


def test_the_precision_that_is_asked_for_is_used(source):
    assert load(source, precision="auto").precision == "fp32"
    chat = load(source, precision="bf16")
    assert chat.precision == "bf16" and chat._backend._engine._batcher._kv.dtype == torch.bfloat16
    assert set(ask(chat, ROWS, choices=["yes", "no"])) <= {"yes", "no"}


def test_a_real_model_answers_streams_and_stops(smol):
    question, answer = "What is the capital of France?", "The capital of France is Paris."
    assert_as_generate(smol, SMOL, [question, "Repeat this: 東京 🙂"], new_tokens=10)
    *pieces, last = stream(smol, question, details=True)
    assert len(pieces) > 3 and "".join(pieces) == last["answer"] == answer
    assert last["finish_reason"] == "stop"
    assert "".join(stream(smol, question, stop=["al of Fr", "capital!"])) == "The capit"


def test_a_real_model_fills_a_schema(smol):
    fields = {"name": {"type": "string"}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    found = ask(smol, ["Anna is 31 and lives in Rome."], schema=schema, max_new_tokens=30)
    assert found == [{"name": "Anna", "age": 31}]
