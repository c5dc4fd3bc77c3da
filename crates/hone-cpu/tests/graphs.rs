//! Passes and buffer plans, judged by running random graphs.

use fastrand::Rng;
use hone_cpu::Cpu;
use hone_graph::reference::interpret;
use hone_graph::*;

const WIDTH: usize = 32;

/// Decoder blocks with random formats, in which any intermediate may also be read elsewhere or be an output.
fn random_graph(rng: &mut Rng, formats: &[Format], stray_reads: bool) -> Graph {
    let mut graph = GraphBuilder::default();
    let matrix = Shape::Matrix { rows: WIDTH, columns: WIDTH };
    let weight = |graph: &mut GraphBuilder, rng: &mut Rng, shape| {
        let format = if shape == matrix { formats[rng.usize(..formats.len())] } else { Format::F32 };
        graph.weight(WeightInfo { name: String::new(), format, shape })
    };
    let linear = |graph: &mut GraphBuilder, rng: &mut Rng, x| {
        let weight = weight(graph, rng, matrix);
        graph.linear(x, weight, None)
    };
    let rotaries = [(0.3f32, Pairing::Neighbours), (0.7, Pairing::Halves)].map(|(base, pairing)| Rotary {
        head_dim: 8,
        pairing,
        frequencies: (0..4).map(|i| base.powi(i)).collect(),
        beyond: None,
        magnitude: 1.0,
    });
    let table = weight(&mut graph, rng, matrix);
    let (mut x, mut taps) = (graph.embed(table, Index::Token, Space::Tokens), Vec::new());
    for _ in 0..2 {
        let gain = weight(&mut graph, rng, Shape::Vector(WIDTH));
        let norm = Norm {
            group: WIDTH,
            is_centered: rng.bool(),
            epsilon: 1e-5,
            gain: Some(gain),
            bias: rng.bool().then_some(gain),
        };
        let normed = graph.norm(x, norm);
        let [q, k, v] = [(); 3].map(|()| linear(&mut graph, rng, normed));
        let turned_q = graph.rotary(q, &rotaries[usize::from(stray_reads && rng.u8(..5) == 0)]);
        let turned_k = graph.rotary(k, &rotaries[0]);
        let layer = graph.cache_layer(KvShape { heads: 4, head_dim: 8 });
        graph.cache_write(layer, turned_k, v);
        let reach = Reach::Earlier { window: rng.bool().then_some(9) };
        let mixed = graph.attention(turned_q, Attention { layer, scale: 0.35, reach, bias: None });
        let projected = linear(&mut graph, rng, mixed);
        let sum = graph.add(x, projected);
        let renormed = graph.norm(sum, norm);
        let [gate, up] = [(); 2].map(|()| linear(&mut graph, rng, renormed));
        let activated =
            graph.activation(gate, [Activation::Silu, Activation::Gelu, Activation::GeluTanh][rng.usize(..3)]);
        let gated = graph.multiply(activated, up);
        let down = linear(&mut graph, rng, gated);
        x = graph.add(sum, down);
        for value in [normed, q, k, v, turned_q, turned_k, mixed, projected, sum, renormed, gate, up, activated, gated]
        {
            match rng.u8(..16) {
                0 if stray_reads => x = graph.add(x, value),
                1 if stray_reads => taps.push(value),
                _ => {}
            }
        }
    }
    let gathered = graph.gather(x);
    let mut graph = graph.finish(gathered);
    graph.outputs.extend(taps);
    graph
}

fn random_weights(rng: &mut Rng, graph: &Graph) -> Vec<Vec<u8>> {
    let values = |rng: &mut Rng, len| (0..len).map(|_| rng.f32() * 0.6 - 0.3).collect::<Vec<_>>();
    graph.weights.iter().map(|weight| weight.format.encode(&values(rng, weight.shape.values())).unwrap()).collect()
}

fn run_on_cpu(cpu: &Cpu, plan: &Plan, stored: &[Vec<u8>], tokens: &[u32], wanted: usize) -> Vec<Vec<f32>> {
    let weights = plan.graph.weights.iter().zip(stored).map(|(info, bytes)| cpu.weight(info, bytes).unwrap()).collect();
    let mut outputs: Vec<_> = plan.graph.outputs.iter().map(|_| cpu.zeros(0).unwrap()).collect();
    let (mut batch, mut cache) = (Batch::default(), cpu.cache(KvType::F32, &plan.graph.cache_layers));
    batch.push(tokens, 0, vec![1, 0], wanted);
    cpu.program(plan.clone(), weights).unwrap().run(&batch, &mut cache, &[], &mut outputs).unwrap();
    outputs.iter().map(|output| cpu.download(output).unwrap()).collect()
}

#[test]
fn fused_equals_unfused_and_the_cpu_follows_the_reference() {
    let (cpu, mut rng) = (Cpu::new(2).unwrap(), Rng::with_seed(1));
    let floats = [Format::F32, Format::F16, Format::Bf16];
    let mixed = [Format::F16, Format::Q8_0, Format::Q4_0, Format::Iq4Nl];
    for case in 0..200 {
        // A rounding difference can flip an int8 level, so those graphs get a wider tolerance.
        let (formats, tolerance) = if case % 2 == 0 { (&floats[..], 1e-5) } else { (&mixed[..], 5e-3) };
        let graph = random_graph(&mut rng, formats, true);
        let stored = random_weights(&mut rng, &graph);
        let weights: Vec<_> =
            graph.weights.iter().zip(&stored).map(|(info, bytes)| info.format.decode(bytes)).collect();
        let tokens: Vec<_> = (0..rng.usize(1..40)).map(|_| rng.u32(..WIDTH as u32)).collect();
        let [unfused, fused] =
            [Fusion::Off, Fusion::On].map(|fusion| Plan::new(graph.clone(), fusion, Format::takes_int8));

        let float_plan = Plan::new(graph.clone(), Fusion::On, |_| false);
        assert!(interpret(&float_plan.graph, &weights, &tokens) == interpret(&graph, &weights, &tokens), "case {case}");
        let expected = interpret(&unfused.graph, &weights, &tokens);
        assert!(interpret(&fused.graph, &weights, &tokens) == expected, "case {case}: a pass changed the result");
        let found = run_on_cpu(&cpu, &fused, &stored, &tokens, tokens.len());
        let wanted = rng.usize(..=tokens.len());
        let some = run_on_cpu(&cpu, &fused, &stored, &tokens, wanted);
        assert!(some[0] == found[0][(tokens.len() - wanted) * WIDTH..] && some[1..] == found[1..], "case {case}");
        assert!(
            run_on_cpu(&cpu, &unfused, &stored, &tokens, tokens.len()) == found,
            "case {case}: fusion changed the CPU's bits"
        );
        for (found, expected) in found.iter().zip(expected.iter().map(|rows| rows.concat())) {
            let error: f32 = found.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
            let size: f32 = expected.iter().map(|x| x * x).sum();
            assert!(
                found.len() == expected.len() && (error / size).sqrt() < tolerance,
                "case {case}: {error} of {size}"
            );
        }
    }
}

#[test]
fn a_plain_block_fuses_fully_and_its_buffers_are_shared() {
    let graph = random_graph(&mut Rng::with_seed(2), &[Format::Q4_0], false);
    let [unfused, fused] = [Fusion::Off, Fusion::On].map(|fusion| Plan::new(graph.clone(), fusion, Format::takes_int8));
    let block = "linear rotary_cache_write attention quantize linear add_norm gated_linear quantize linear";
    // After the last attention, only the rows that were asked for go on.
    let last = block.replace("attention quantize linear", "attention gather quantize linear gather");
    let ops: Vec<_> = fused.graph.nodes.iter().map(|node| node.op.name()).collect();
    assert_eq!(ops.join(" "), format!("embed norm {block} add_norm {last} add"));
    assert_eq!(fused.graph.nodes[2].op.matrices().len(), 3);
    let norm_forms: Vec<_> = fused.graph.nodes[1].outputs.iter().map(|&id| fused.graph.value(id).form).collect();
    assert_eq!(norm_forms, [Form::Int8]);
    assert!(fused.intermediate_bytes() < unfused.intermediate_bytes());
    assert!(fused.scratch_bytes(1, 1) < fused.intermediate_bytes() / 2);
}
