//! Log-probabilities, penalties and samples, against the model's own logits.

use hone_engine::*;
use hone_graph::{Batch, KvType, Sampling};
use hone_testkit::TinyModel;

use crate::{cpu, exact_scheduler, greedy, logits, open, replies, spoken};

fn all_logits(checkpoint: &hone_models::Checkpoint, tokens: &[u32]) -> Vec<f32> {
    let (options, mut batch) = (LoadOptions { kv_type: KvType::F32, ..LoadOptions::default() }, Batch::default());
    batch.push(tokens, 0, (0..20).collect(), tokens.len());
    logits(&mut Model::load(checkpoint, &cpu(1), options).unwrap(), &batch)
}

#[test]
fn logprobs_are_the_models_own_even_after_a_cached_prompt_and_under_penalties() {
    let (checkpoint, _folder) = open(&TinyModel::named("smol"));
    let (mut scheduler, prompt) = (exact_scheduler(&checkpoint), (0..150).collect::<Vec<_>>());
    replies(&mut scheduler, greedy(prompt.clone(), 1), 1);
    let (presence, frequency) = (0.7, -1.1);
    let penalties = Penalties { presence, frequency, ..Penalties::NONE };
    let request = Request { logprobs: Some(3), prompt_logprobs: Some(3), penalties, ..greedy(prompt.clone(), 60) };
    let events = replies(&mut scheduler, request, 1).remove(0);
    let Event::PromptLogprobs(of_prompt) = &events[0] else { panic!("{:?}", events[0]) };
    let of_reply =
        events.iter().filter_map(|event| if let Event::Logprobs(found) = event { Some(found) } else { None });
    let (found, tokens) = (of_prompt.iter().chain(of_reply).collect::<Vec<_>>(), [prompt, spoken(&events).0].concat());
    assert_eq!(found.len(), tokens.len() - 1);
    for (position, (row, found)) in (1..).zip(all_logits(&checkpoint, &tokens).chunks(300).zip(found)) {
        let (total, own) = (row.iter().map(|logit| logit.exp()).sum::<f32>().ln(), row[tokens[position] as usize]);
        assert_eq!(
            (found.token, found.rank, found.top.len()),
            (tokens[position], 1 + row.iter().filter(|&&x| x > own).count(), 3)
        );
        assert!((found.logprob - (own - total)).abs() < 1e-4);
        assert!((found.top[0].1 - (row.iter().copied().fold(f32::MIN, f32::max) - total)).abs() < 1e-4);
        if position >= 150 {
            let times = |id: usize| tokens[150..position].iter().filter(|&&token| token as usize == id).count() as f32;
            let penalized = |id: &usize| row[*id] - presence * times(*id).min(1.0) - frequency * times(*id);
            assert_eq!((0..300).max_by(|a, b| penalized(a).total_cmp(&penalized(b))), Some(tokens[position] as usize));
        }
    }
}

#[test]
fn samples_read_and_hold_their_prompt_once_even_without_the_prefix_cache() {
    let (checkpoint, _folder) = open(&TinyModel::named("qwen3_5"));
    let model = Model::load(&checkpoint, &cpu(1), LoadOptions::default()).unwrap();
    let limits = Limits { shares_prefixes: false, ..Limits::new(640, 300, 99) };
    let mut scheduler = Scheduler::new(model, checkpoint.codec.clone(), limits, Speculation::OFF);
    let request = Request { sampling: Sampling { temperature: 1.0, ..Sampling::GREEDY }, ..greedy(vec![9; 200], 10) };
    let (senders, receivers): (Vec<_>, Vec<_>) = (0..8).map(|_| std::sync::mpsc::channel()).unzip();
    scheduler.submit_many(request, senders.into_iter().map(|sender| Box::new(sender) as _).collect()).unwrap();
    (0..2).for_each(|_| scheduler.step());
    assert_eq!((scheduler.running(), scheduler.pages_in_use(), crate::run_dry(&mut scheduler)), (8, 6 + 8, 8));
    let texts: std::collections::HashSet<_> =
        receivers.iter().map(|events| spoken(&events.try_iter().collect::<Vec<_>>()).0).collect();
    assert_eq!(texts.len(), 8);
}
