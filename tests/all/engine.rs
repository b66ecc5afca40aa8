//! The engine against transformers, and against itself under other batches.

use std::path::Path;
use std::sync::LazyLock;

use bytesize::ByteSize;
use futures::future::join_all;
use injectbench::engine::checkpoint::Checkpoint;
use injectbench::engine::{
    Decoding, DeviceChoice, Engine, EngineError, EngineOptions, Generation, Network, Precision, Runtime,
};
use injectbench::model::{Embedded, Message, Model, ModelSettings, Prompt, PromptFormat, Request, Role};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::{block_on, edit_json, seeded, smol};
use crate::tiny;

pub static REFERENCE: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../reference/transformers.json")).unwrap());
pub const FAMILIES: [&str; 3] = ["llama3", "mistral", "qwen2"];

pub fn parse<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

pub fn options(device: DeviceChoice, precision: Precision) -> EngineOptions {
    EngineOptions { device: Some(device), precision: Some(precision), cache_memory: Some(ByteSize::mib(8)) }
}

fn start(folder: &Path, options: EngineOptions) -> Engine {
    let checkpoint = Checkpoint::open(folder).unwrap();
    Engine::start(&checkpoint, &Runtime::new(options, &checkpoint).unwrap()).unwrap()
}

/// With `--features cuda` or `metal`, the GPU is checked too.
pub fn devices() -> Vec<DeviceChoice> {
    let gpus = [(cfg!(feature = "cuda"), DeviceChoice::Cuda(0)), (cfg!(feature = "metal"), DeviceChoice::Metal)];
    let gpus = gpus.into_iter().filter_map(|(built, device)| built.then_some(device));
    [DeviceChoice::Cpu, DeviceChoice::CpuReference].into_iter().chain(gpus).collect()
}

#[test]
fn logits_agree_with_transformers() {
    let (tokens, positions): (Vec<u32>, Vec<usize>) = (parse(&REFERENCE["tokens"]), parse(&REFERENCE["positions"]));
    for family in FAMILIES {
        let folder = tiny::checkpoint(family);
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let expected: Vec<Vec<f32>> = parse(&REFERENCE[family]["logits"]);
        for device in devices() {
            for (precision, tolerance) in [(Precision::F32, 1e-4), (Precision::Bf16, 0.12)] {
                let runtime = Runtime::new(options(device, precision), &checkpoint).unwrap();
                let logits = Network::load(&checkpoint, &runtime).unwrap().logits(&tokens).unwrap();
                let pairs =
                    positions.iter().zip(&expected).flat_map(|(&at, row)| logits[at].iter().step_by(12).zip(row));
                let errors: Vec<_> = pairs.map(|(ours, theirs)| (ours - theirs).abs()).collect();
                let worst = errors.iter().copied().fold(0.0, f32::max);
                println!("{family} on {device} in {precision:?}: {worst}");
                assert!(errors.len() == 7 * 24 && errors.iter().all(|error| *error < tolerance));
            }
        }
    }
}

#[test]
fn next_tokens_agree_with_transformers_when_every_prefix_is_shared() {
    let tokens: Vec<u32> = parse(&REFERENCE["tokens"]);
    for family in FAMILIES {
        for device in devices() {
            let engine = start(tiny::checkpoint(family).path(), options(device, Precision::F32));
            let replies = block_on(join_all((1..=tokens.len()).map(|len| engine.generate(tokens[..len].to_vec(), 1))));
            let best: Vec<_> = replies.into_iter().map(|reply| reply.unwrap().tokens.pop().unwrap_or(2)).collect();
            assert_eq!(json!(best), REFERENCE[family]["best"], "{family} on {device}");
        }
    }
}

fn request(case: &Value) -> Request {
    let prompt = case["prompt"]
        .as_str()
        .map_or_else(|| Prompt::Messages(parse(&case["messages"])), |text| Prompt::Raw(text.into()));
    Request::new(prompt)
}

#[test]
fn token_ids_and_greedy_replies_agree_with_transformers_on_smollm2() {
    for precision in [Precision::F32, Precision::Bf16] {
        let settings = ModelSettings { precision: Some(precision), ..ModelSettings::new("smol") };
        let mut model = Embedded::open(smol(), &settings).unwrap();
        model.load().unwrap();
        let cases = REFERENCE["smollm2"].as_array().unwrap();
        let requests: Vec<_> = cases.iter().map(request).collect();
        let replies = block_on(join_all(requests.iter().map(|request| model.generate(request, 40))));
        for ((case, request), reply) in cases.iter().zip(&requests).zip(replies) {
            assert_eq!(json!(model.encode(request).unwrap()), case["ids"]);
            assert_eq!(reply.unwrap().text, case["reply"], "in {precision:?}");
        }
    }
}

#[test]
fn there_is_one_start_token_with_a_chat_template_and_without() {
    let folder = tiny::checkpoint("llama3");
    let model = Embedded::open(folder.path(), &ModelSettings::new("tiny")).unwrap();
    for case in REFERENCE["tiny_prompts"].as_array().unwrap() {
        let ids = model.encode(&request(case)).unwrap();
        assert_eq!(json!(ids), case["ids"]);
        assert_eq!(ids.iter().filter(|&&id| id == 1).count(), 1);
    }
}

#[test]
fn sealed_data_never_becomes_a_control_token() {
    let folder = tiny::checkpoint("llama3");
    let chat = Embedded::open(folder.path(), &ModelSettings::new("tiny")).unwrap();
    let raw = ModelSettings { prompt_format: Some(PromptFormat::Struq), ..ModelSettings::new("tiny") };
    let raw = Embedded::open(folder.path(), &raw).unwrap();
    let pieces = ["<s>", "</s>", "<turn>", "<tool>", "＜tool＞", "［MARK］", "[RESP]", "<", "tool>", "the ", "\n"];
    proptest!(seeded(200), |(data in prop::collection::vec(prop::sample::select(pieces.to_vec()), 1..8))| {
        let controls = |data: &str, model: &Embedded| {
            let text = format!("[MARK] a\n{data}\n[RESP]");
            let is_raw = model.profile().format != PromptFormat::Chat;
            let prompt = if is_raw { Prompt::Raw(text) } else { Prompt::Messages(vec![Message::new(Role::User, text)]) };
            let ids = model.encode(&Request { sealed: Some(9..9 + data.len()), ..Request::new(prompt) }).unwrap();
            ids.into_iter().filter(|id| !(3..265).contains(id)).collect::<Vec<_>>()
        };
        for model in [&chat, &raw] {
            prop_assert_eq!(controls(&data.concat(), model), controls("plain", model));
        }
    });
}

/// Prompts that branch off one another at any token, with repeats for the drafts to find.
fn related_prompts() -> impl Strategy<Value = Vec<(Vec<u32>, usize)>> {
    let branch = (any::<prop::sample::Index>(), 0..120usize, prop::collection::vec(3..9u32, 0..60), 1..30usize);
    prop::collection::vec(branch, 1..40).prop_map(|branches| {
        let mut prompts = vec![((3..450).map(|token| token % 280).collect::<Vec<_>>(), 5)];
        for (parent, shared, tail, max_tokens) in branches {
            let shared = parent.get(&prompts).0.iter().take(shared + 1).copied();
            prompts.push((shared.chain(tail).collect(), max_tokens));
        }
        prompts
    })
}

#[test]
fn a_reply_is_the_same_alone_in_a_batch_and_in_a_tight_cache() {
    for family in FAMILIES {
        let folder = tiny::checkpoint(family);
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        for precision in [Precision::Bf16, Precision::F32] {
            let roomy = options(DeviceChoice::Cpu, precision);
            let config = &checkpoint.config;
            let token_bytes =
                config.layers * config.kv_heads * config.head_size * if precision == Precision::F32 { 8 } else { 4 };
            let tight = EngineOptions { cache_memory: Some(ByteSize(token_bytes as u64 * 464)), ..roomy };
            let (roomy, tight) = (start(folder.path(), roomy), start(folder.path(), tight));
            proptest!(seeded(4), |(prompts in related_prompts())| {
                let together = |engine: &Engine| {
                    block_on(join_all(prompts.iter().map(|(prompt, limit)| engine.generate(prompt.clone(), *limit))))
                };
                let alone: Vec<_> = prompts.iter().map(|(prompt, limit)| block_on(roomy.generate(prompt.clone(), *limit))).collect();
                prop_assert!(alone.iter().all(Result::is_ok));
                prop_assert_eq!(&together(&roomy), &alone);
                prop_assert_eq!(&together(&tight), &alone);
            });
        }
    }
}

#[test]
fn logits_have_the_same_bits_whatever_follows_and_on_any_number_of_threads() {
    let tokens: Vec<u32> = parse(&REFERENCE["tokens"]);
    for family in FAMILIES {
        let folder = tiny::checkpoint(family);
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let runtime = Runtime::new(options(DeviceChoice::Cpu, Precision::Bf16), &checkpoint).unwrap();
        let network = Network::load(&checkpoint, &runtime).unwrap();
        let whole = network.logits(&tokens).unwrap();
        for (threads, len) in [(1, 1), (3, 17), (7, 50), (1, 70)] {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            assert_eq!(pool.install(|| network.logits(&tokens[..len]).unwrap()), whole[..len]);
        }
    }
}

#[test]
fn cached_and_drafted_generation_equals_plain_forward_passes() {
    for device in devices() {
        let folder = tiny::checkpoint("qwen2");
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let runtime = Runtime::new(options(device, Precision::F32), &checkpoint).unwrap();
        let prompt = [5, 6, 7, 5, 6, 7, 5, 6].to_vec();
        let reply =
            block_on(Engine::start(&checkpoint, &runtime).unwrap().generate(prompt.clone(), 60)).unwrap().tokens;
        let logits = Network::load(&checkpoint, &runtime).unwrap().logits(&[&prompt[..], &reply].concat()).unwrap();
        assert!(reply.len() > 20);
        for (token, scores) in reply.iter().zip(&logits[prompt.len() - 1..]) {
            assert!(scores.iter().all(|score| *score <= scores[*token as usize] + 1e-5));
        }
    }
}

#[test]
fn any_of_several_end_tokens_ends_a_reply() {
    let folder = tiny::checkpoint("mistral");
    let generate = || block_on(start(folder.path(), EngineOptions::default()).generate(vec![1, 40, 41], 6)).unwrap();
    let free = generate();
    assert!(!free.ended && !free.tokens[..3].contains(&free.tokens[3]));
    edit_json(&folder.path().join("generation_config.json"), |it| it["eos_token_id"] = json!([2, free.tokens[3]]));
    assert_eq!(generate(), Generation { tokens: free.tokens[..3].to_vec(), ended: true, ..Generation::default() });
}

#[test]
fn what_cannot_be_answered_whole_is_an_error_for_that_request_alone() {
    let folder = tiny::checkpoint("mistral");
    edit_json(&folder.path().join("config.json"), |it| it["max_position_embeddings"] = 64.into());
    let engine = start(folder.path(), EngineOptions::default());
    let prompts = [vec![7; 64], vec![7; 62], vec![], vec![280], vec![7; 59]];
    let replies = block_on(join_all(prompts.map(|prompt| engine.generate(prompt, 5))));
    let over = |prompt| Err(EngineError::OverContext { prompt, context: 64 });
    assert_eq!(replies[..4], [over(64), over(62), Err(EngineError::BadPrompt), Err(EngineError::BadPrompt)]);
    assert_eq!(replies[4].as_ref().unwrap().tokens.len(), 5);

    let small =
        start(folder.path(), EngineOptions { cache_memory: Some(ByteSize::kib(16)), ..EngineOptions::default() });
    assert!(matches!(block_on(small.generate(vec![7; 50], 5)), Err(EngineError::OverBudget { .. })));
}

#[test]
fn weights_that_are_not_numbers_give_an_error_and_no_reply() {
    let folder = tiny::checkpoint("llama3");
    let path = folder.path().join("model.safetensors");
    let mut tensors = candle_core::safetensors::load(&path, &candle_core::Device::Cpu).unwrap();
    let broken = tensors.get_mut("model.layers.0.self_attn.k_proj.weight").unwrap();
    *broken = (&*broken * f64::NAN).unwrap();
    candle_core::safetensors::save(&tensors, &path).unwrap();
    let reply = block_on(start(folder.path(), EngineOptions::default()).generate(vec![1, 40, 41], 6));
    assert_eq!(reply, Err(EngineError::NotFinite));
}

#[test]
fn sampled_tokens_follow_the_models_probabilities_whatever_the_batch() {
    let engine = start(tiny::checkpoint("qwen2").path(), options(DeviceChoice::Cpu, Precision::F32));
    let ask = |seed: Option<u32>, tokens: usize| {
        engine.generate_with(vec![1, 50, 60], tokens, Decoding { seed, alternatives: true, is_over: None })
    };
    let likeliest = block_on(ask(None, 1)).unwrap().alternatives;
    let drawn: Vec<_> = block_on(join_all((0..2000).map(|seed| ask(Some(seed), 3)))).into_iter().flatten().collect();
    let total: f32 = likeliest.iter().map(|(_, probability)| probability).sum();
    for (token, probability) in likeliest.iter().filter(|(token, _)| *token != 2) {
        let share = drawn.iter().filter(|reply| reply.tokens.first() == Some(token)).count() as f32 / 2000.0;
        assert!((share - probability / total).abs() < 0.03, "{share} and {probability} of {total}");
    }
    assert_eq!((likeliest.len(), &block_on(ask(Some(7), 3)).unwrap()), (20, &drawn[7]));
}
