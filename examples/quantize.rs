//! Quantizes a model, and generates with the result:
//! `cargo run --release --example quantize -- HuggingFaceTB/SmolLM2-135M-Instruct out/smollm2`

use ortq::{Context, Event, Generator, Job, Provider};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, model, folder] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: quantize MODEL FOLDER".into());
    };
    let context = Context::new().with_observer(|event| match event {
        // About ten lines for a long stage.
        Event::Progress { done, total, .. } if done % total.div_ceil(10).max(1) != 0 => {}
        event => eprintln!("{event}"),
    });

    let outcome = ortq::quantize(&Job::new(model), folder, &context)?;
    println!("KL {:.5}; the gate allows {}", outcome.report.kl, outcome.report.gate.max_kl);
    if !outcome.passed() {
        return Err(outcome.report.gate.failures.join("; ").into());
    }

    let runtime = context.runtime(Provider::Cpu)?;
    let mut generator = Generator::open(&runtime, &outcome.folder, &context.session_options())?;
    let prompt = generator.tokenizer().encode_prompt("Why is the sky blue?")?;
    let mut settings = generator.defaults().greedy();
    settings.max_new_tokens = 64;
    println!("{}", generator.generate(&prompt, &settings)?.finish()?.text);
    Ok(())
}
