use base64::prelude::{BASE64_STANDARD, Engine as _};
use ortq_testing::{Head, TinyEncoder};
use serde_json::{Value, json};

use super::{CHAT, Served, chat};
use crate::sandbox::Sandbox;

fn with_encoders() -> Sandbox {
    let sandbox = Sandbox::new();
    for (name, head) in [("a", Head::Mean), ("rank", Head::Reranker), ("label", Head::Classifier)] {
        TinyEncoder::new("bert", head).write_onnx(sandbox.path(name));
    }
    sandbox
}

#[track_caller]
fn assert_close(a: &Value, b: &Value) {
    let [a, b]: [Vec<f32>; 2] = [a, b].map(|own| serde_json::from_value(own.clone()).unwrap());
    assert!(
        a.len() == b.len() && a.iter().zip(&b).all(|(a, b)| (a - b).abs() < 1e-5),
        "{a:?} {b:?}"
    );
}

#[test]
fn embeddings_and_scores_are_those_of_the_commands() {
    let sandbox = with_encoders();
    let texts: Vec<_> = (1..=20).map(|count| "cat ".repeat(count)).collect();
    sandbox.write("texts.txt", texts.join("\n"));
    let own = |args: &[&str]| {
        sandbox.run(&[args, &["-i", "texts.txt", "--json"]].concat()).succeeds().json()
    };
    let served = Served::start(&sandbox, &["a", "rank"]);

    let floats = served.post("/v1/embeddings", &json!({"model": "any", "input": texts})).json();
    assert_close(&floats["data"][19]["embedding"], &own(&["embed", "a"])["embeddings"][19]);
    let body = json!({"input": texts[19], "encoding_format": "base64"});
    let packed = served.post("/v1/embeddings", &body).json();
    let bytes = BASE64_STANDARD.decode(packed["data"][0]["embedding"].as_str().unwrap()).unwrap();
    let unpacked = bytes.as_chunks().0.iter().map(|four| f32::from_le_bytes(*four)).collect();
    assert_close(&unpacked, &floats["data"][19]["embedding"]);
    assert_eq!(packed["usage"]["prompt_tokens"], 62);

    let body = json!({"query": "dog", "documents": texts, "top_n": 3, "return_documents": true});
    let results = served.post("/v1/rerank", &body).json()["results"].take();
    let mut scores: Vec<f32> =
        serde_json::from_value(own(&["rerank", "rank", "-q", "dog"])["scores"].take()).unwrap();
    scores.sort_by(|a, b| b.total_cmp(a));
    let top =
        results.as_array().unwrap().iter().map(|one| one["relevance_score"].clone()).collect();
    assert_close(&top, &json!(scores[..3]));
    assert_eq!(
        results[0]["document"]["text"],
        texts[results[0]["index"].as_u64().unwrap() as usize]
    );
}

#[test]
fn requests_find_their_model_or_hear_why_not() {
    let sandbox = with_encoders();
    sandbox.run(&["serve", "label", "--port", "0"]).fails(2, &["label is a classifier"]);
    sandbox.run(&["serve", "a", "a", "--port", "0"]).fails(2, &["two models are named a"]);
    let served = Served::start(&sandbox, &["a", "a", "--name", "org/one", "--name", "two"]);
    let get = |route| served.call("GET", route, &[], "");
    assert_eq!(get("/v1/models").json()["data"][0], get("/v1/models/org/one").json());
    served.post(CHAT, &chat(json!({}))).refuses(404, "no text model");
    let embed = |body| served.post("/v1/embeddings", &body);
    embed(json!({"model": "three", "input": "a"})).refuses(404, "one of org/one, two");
    embed(json!({"model": "two", "input": [[1, 2]]})).refuses(400, "not token ids");
    embed(json!({"model": "two", "input": "a", "dimensions": 999})).refuses(400, "dimensions");
    let long = json!(["a", "a ".repeat(999)]);
    embed(json!({"model": "two", "input": long})).refuses(400, "index 1 has 1001 tokens");
    assert_eq!(
        embed(json!({"model": "two", "input": long, "truncate": true})).json()["model"],
        "two"
    );
}
