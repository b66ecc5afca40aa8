//! Tiny random checkpoints, with the weights that `tests/reference/generate.py` gives transformers.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};
use tempfile::TempDir;

pub fn weight(name: &str, shape: &[usize]) -> Tensor {
    let (a, b) = name.bytes().fold((1u64, 0u64), |(a, b), byte| (a + byte as u64, (b + a + byte as u64) % 65521));
    let mut state = b << 16 | a;
    let values = (0..shape.iter().product()).map(|_| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        let value = (state >> 56) as f32 - 128.0;
        if name.contains("norm") { 1.0 + (value / 4.0).floor() / 128.0 } else { value / 512.0 }
    });
    Tensor::from_vec(values.collect(), shape, &Device::Cpu).unwrap()
}

/// `llama3` is stored in bf16, `mistral` in f16, and `qwen2` in f32 and two shards.
pub fn checkpoint(family: &str) -> TempDir {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/tiny");
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name);
    fs::copy(source.join(format!("{family}.json")), path("config.json")).unwrap();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(source.join(name), path(name)).unwrap();
    }
    let config: Value = serde_json::from_slice(&fs::read(path("config.json")).unwrap()).unwrap();
    let size = |key: &str| config[key].as_u64().unwrap() as usize;
    let (hidden, inner, heads) = (size("hidden_size"), size("intermediate_size"), size("num_attention_heads"));
    let head = config["head_dim"].as_u64().map_or(hidden / heads, |size| size as usize);
    let (queries, keys) = (heads * head, size("num_key_value_heads") * head);

    let mut shapes = vec![("model.norm.weight".to_owned(), vec![hidden])];
    shapes.push(("model.embed_tokens.weight".into(), vec![size("vocab_size"), hidden]));
    if config["tie_word_embeddings"] == false {
        shapes.push(("lm_head.weight".into(), vec![size("vocab_size"), hidden]));
    }
    for layer in 0..size("num_hidden_layers") {
        let mut add = |name: &str, shape: &[usize]| shapes.push((format!("model.layers.{layer}.{name}"), shape.into()));
        add("input_layernorm.weight", &[hidden]);
        add("post_attention_layernorm.weight", &[hidden]);
        add("self_attn.o_proj.weight", &[hidden, queries]);
        add("mlp.gate_proj.weight", &[inner, hidden]);
        add("mlp.up_proj.weight", &[inner, hidden]);
        add("mlp.down_proj.weight", &[hidden, inner]);
        for (part, width) in [("q", queries), ("k", keys), ("v", keys)] {
            add(&format!("self_attn.{part}_proj.weight"), &[width, hidden]);
            if family == "qwen2" {
                add(&format!("self_attn.{part}_proj.bias"), &[width]);
            }
        }
    }

    let (dtype, files) = match family {
        "llama3" => (DType::BF16, &["model.safetensors"][..]),
        "mistral" => (DType::F16, &["model.safetensors"][..]),
        _ => (DType::F32, &["model-1.safetensors", "model-2.safetensors"][..]),
    };
    let mut index = HashMap::new();
    for (file, shapes) in files.iter().zip(shapes.chunks(shapes.len().div_ceil(files.len()))) {
        let tensors = shapes.iter().map(|(name, shape)| (name, weight(name, shape).to_dtype(dtype).unwrap()));
        candle_core::safetensors::save(&tensors.collect(), path(file)).unwrap();
        index.extend(shapes.iter().map(|(name, _)| (name, file)));
    }
    if files.len() > 1 {
        fs::write(path("model.safetensors.index.json"), json!({ "weight_map": index }).to_string()).unwrap();
    }
    folder
}
