//! `report.html` and `summary.html`, as text and in headless Chromium.

use std::env;
use std::process::Command;

use ortq_graph::{Model, find_sites};
use ortq_testing::TinyModel;
use serde_json::{Value, json};

use super::planted::Bigrams;
use super::quantize;
use crate::sandbox::Sandbox;

const MARKUP: &str = "\"'></pre></code></title><img src=x id=planted>";

/// Runs in a page that frames the report at two widths, light and dark.
const MEASURE: &str = r#"<script>onload = () => {
  const brightness = colour => colour.match(/\d+/g).slice(0, 3).reduce((sum, part) => sum + +part, 0) / 3;
  const measure = ({contentDocument: page}) => {
    const all = selector => [...page.querySelectorAll(selector)];
    all("details").forEach(details => details.open = true);
    const {color, backgroundColor} = getComputedStyle(page.body);
    const names = () => all(".sortable tbody a").map(link => link.textContent).join();
    const sorted = () => (all(".sortable button")[1]?.click(), names());
    const isPastEdge = text => text.getBoundingClientRect().right > page.documentElement.clientWidth + 1;
    return {
      verdict: page.body.firstElementChild.querySelector("h1").textContent,
      sections: all("section").map(section => section.id),
      foreign: all("img, script:not([nonce]), [src], [href]:not([href^='./'])").length,
      cut_off: all("html, .scroll").some(box => box.scrollWidth > box.clientWidth) || all("small").some(isPastEdge),
      bars: all("i, .area .mark").some(bar => bar.offsetWidth && bar.offsetHeight),
      dark: brightness(backgroundColor) < 50 && brightness(color) > 200,
      by_size: [sorted(), sorted()],
    };
  };
  const frames = [...document.querySelectorAll("iframe")];
  document.body.textContent = "RESULT" + JSON.stringify(frames.map(measure)) + "RESULT";
}</script>"#;

/// What the page looks like on a phone and on a desktop, or `None` with no browser.
fn in_browser(sandbox: &Sandbox, page: &str) -> Option<Value> {
    let is_installed = |name: &&str| Command::new(name).arg("--version").output().is_ok();
    let Some(browser) =
        ["chromium", "chromium-browser", "google-chrome"].into_iter().find(is_installed)
    else {
        assert!(env::var_os("ORTQ_REQUIRE_BROWSER").is_none(), "Chromium is not on PATH");
        eprintln!("Chromium is not on PATH, so report.html was checked only as text");
        return None;
    };
    let source = sandbox.read(page).replace('&', "&amp;").replace('"', "&quot;");
    let frames = ["light", "dark"].map(|scheme| {
        [360, 1280].map(|width| {
            format!(
                "<iframe width={width} style='color-scheme:{scheme}' srcdoc=\"{source}\"></iframe>"
            )
        })
    });
    sandbox
        .write("frames.html", format!("<meta charset=utf-8>{}{MEASURE}", frames.concat().concat()));

    let mut command = Command::new(browser);
    command.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--dump-dom"]);
    command.args([
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]);
    // Chromium does not start as root with its sandbox on.
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::uid(&sandbox.path("frames.html").metadata().unwrap()) == 0 {
        command.arg("--no-sandbox");
    }
    command.arg(format!("--user-data-dir={}", sandbox.path("profile").display()));
    let output = command.arg(sandbox.path("frames.html")).output().unwrap();
    let dom = String::from_utf8_lossy(&output.stdout);
    let result = dom.split("RESULT").nth(1).unwrap_or_else(|| panic!("{output:?}"));
    Some(serde_json::from_str(result).unwrap())
}

#[track_caller]
fn check(sandbox: &Sandbox, page: &str, verdict: &str, sections: &[&str], by_size: [&str; 2]) {
    let text = sandbox.read(page);
    assert!(text.contains(verdict) && text.contains("&lt;img src=x id=planted&gt;"), "{text}");
    assert!(!text.contains("<img") && !text.contains("http:"));
    if let Some(seen) = in_browser(sandbox, page) {
        let expected = |dark| json!({"verdict": verdict, "sections": sections, "foreign": 0, "cut_off": false, "bars": true, "dark": dark, "by_size": by_size});
        assert_eq!(seen, json!([false, false, true, true].map(expected)));
    }
}

#[test]
fn a_jobs_page_gives_the_verdict_first_and_keeps_names_as_text() {
    let sandbox = Sandbox::new();
    let file = TinyModel { spikes: true, ..TinyModel::default() }.write_onnx(sandbox.path("plain"));
    let mut model = Model::load(file).unwrap();
    for product in find_sites(&model.graph).into_iter().flat_map(|site| site.products) {
        let mut node = model.graph.node(product.node).clone();
        node.name += MARKUP;
        model.graph.replace_node(product.node, node).unwrap();
    }
    ortq_export::write_folder(&sandbox.path("plain"), &model, &sandbox.path("float")).unwrap();

    let sections = ["sensitivity", "ranges", "divergence", "generations", "recipe"];
    quantize(&sandbox, &["-o", "good"]).succeeds();
    check(&sandbox, "good/report.html", "Passed the quality gate", &sections, ["", ""]);
    quantize(&sandbox, &["--preset", "minmax", "-o", "bad"]).exits(3);
    assert!(sandbox.read("bad.failed/report.html").contains("<h1>Missed the quality gate"));
}

#[test]
fn a_comparisons_page_marks_where_replies_part_and_keeps_them_as_text() {
    let sandbox = Sandbox::new();
    Bigrams::saying_ok().write(&sandbox, "float");
    let says_a_tag = b"k<img>"
        .windows(2)
        .fold(Bigrams::saying_ok(), |table, pair| table.with(pair[0], pair[1], 20.0));
    says_a_tag.write(&sandbox, "other");
    let args = ["compare", "float", "other", "--no-speed", "-p", MARKUP, "--max-kl", "0.001"];
    let rows = [json!({"prompt": MARKUP, "answer": "ok"}), json!({"prompt": "a", "regex": "^o"})];
    sandbox.write("task.json", json!(rows).to_string());
    let task = sandbox
        .run(&[&args[..], &["--task", "task.json", "--json"]].concat())
        .exits(3)
        .json()["candidates"][0]["task"]
        .take();
    assert_eq!(
        [&task["float"], &task["quantized"], &task["flipped"][0]["prompt"]],
        [&json!(1.0), &json!(0.5), &json!(MARKUP)]
    );
    assert!(sandbox.read("comparison/report.html").contains("<mark>ok&lt;img&gt;aaa"));
    let sections = ["models", "task", "divergence", "generations", "recipe"];
    check(&sandbox, "comparison/report.html", "Failed the comparison", &sections, ["", ""]);
}

#[test]
fn a_batchs_page_names_the_variant_sorts_its_table_and_keeps_errors_as_text() {
    let sandbox = Sandbox::new();
    TinyModel::default().write(sandbox.path("float"));
    let defaults = json!({"model": "float", "calibration": {"samples": 4}, "gate": {"tokens": 128, "max_kl": 1}});
    let jobs = json!([{"name": "b", "preset": "w8"}, {"name": "a", "preset": "w4"}, {"name": "c", "exclude": [MARKUP]}]);
    sandbox.write(
        "job.yaml",
        json!({"ship": {"max_kl": 1}, "defaults": defaults, "jobs": jobs}).to_string(),
    );
    sandbox.run(&["run", "job.yaml", "-o", "out"]).exits(2);
    assert!(sandbox.read("out/summary.html").contains(r#"href="./a/report.html""#));
    check(&sandbox, "out/summary.html", "Ship a", &["variants", "charts"], ["a,b", "b,a"]);
}
