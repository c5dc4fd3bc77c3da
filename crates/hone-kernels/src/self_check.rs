//! A start-up comparison with the scalar kernels, against CPUs and emulators that misreport or miscompute.

use crate::{
    Activation, Attention, BLOCK, Error, Factor, Format, Grid, Int8Block, Isa, Kernels, KvCache, KvShape, KvType,
    LinearInput, NormParts, Segment, Tiles, View, Writing,
};

/// Enough for two tiles of different sizes.
const TOKENS: usize = 7;
const WIDTH: usize = 8 * BLOCK;
/// Enough for a pair of panels on one thread.
const ROWS: usize = 32;

pub(crate) fn run(isa: Isa) -> Result<(), Error> {
    let (found, expected) = (results(&Kernels::unchecked(isa, 1)?), results(&Kernels::unchecked(Isa::SCALAR, 1)?));
    match first_difference(found, &expected) {
        Some(kernel) => Err(Error::SelfCheck { isa: isa.name(), kernel }),
        None => Ok(()),
    }
}

type Results = Vec<(String, Vec<f32>)>;

fn first_difference(found: Results, expected: &Results) -> Option<String> {
    let close = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-5 * (1.0 + b.abs());
    let mut pairs = found.into_iter().zip(expected);
    pairs.find(|(found, expected)| !found.1.iter().zip(&expected.1).all(close)).map(|(found, _)| found.0)
}

fn results(kernels: &Kernels) -> Results {
    let values = |len: usize| -> Vec<f32> { (0..len).map(|i| (i * i % 251) as f32 / 125.0 - 1.0).collect() };
    let x = values(TOKENS * WIDTH);
    let mut out = vec![0.0; x.len()];
    let mut results = Vec::new();

    kernels.norm(&x, NormParts { is_centered: true, epsilon: 1e-5, gain: Some(&x), bias: None }, &mut out);
    results.push(("norm".to_owned(), out.clone()));

    let mut int8 = vec![Int8Block::default(); x.len() / BLOCK];
    kernels.quantize(&x, &mut int8);
    for format in Format::ALL.into_iter().filter(|format| !format.is_decoded_for_products()) {
        // Three bits are clear in every other byte, which makes any scale a small finite number.
        let arbitrary = (0..format.bytes(ROWS * WIDTH)).map(|i| (i * i % 251) as u8 & [0xff, 0xa7][i % 2]);
        let matrix = kernels.pack(format, ROWS, WIDTH, &arbitrary.collect::<Vec<_>>());
        let mut products = vec![0.0; TOKENS * ROWS];
        kernels.linear(LinearInput { tokens: TOKENS, floats: &x, int8: &int8 }, &[&matrix], &mut [&mut products]);
        results.push((format!("{format} product"), products));
    }

    let narrow = kernels.pack(Format::Q8_0, ROWS, WIDTH, &Grid::narrow_q8_0(&values(ROWS * WIDTH)));
    let mut products = vec![0.0; TOKENS * ROWS];
    kernels.linear(LinearInput { tokens: TOKENS, floats: &x, int8: &int8 }, &[&narrow], &mut [&mut products]);
    results.push(("narrow Q8_0 product".to_owned(), products));

    let mut tiles = Tiles::default();
    kernels.tile(View::new(&x, TOKENS).turned(), &mut tiles);
    let mut products = vec![0.0; TOKENS * ROWS];
    kernels.product(&tiles, Factor::from(&narrow).turned(), Writing::Set, &mut products);
    results.push(("training product".to_owned(), products));

    kernels.activate(Activation::Silu, &x, &mut out);
    results.push(("activation".to_owned(), out.clone()));

    for kv_type in KvType::ALL {
        let mut cache = KvCache::new(kv_type, &[KvShape { heads: WIDTH / BLOCK, head_dim: BLOCK }]);
        cache.grow_to(1);
        x.chunks(WIDTH).enumerate().for_each(|(position, row)| cache.write(0, &[0], position, row, row));
        let segment = Segment { len: TOKENS, pages: vec![0], ..Segment::default() };
        kernels.attention(&cache, Attention::causal(0, 0.2), &[segment], &x, &mut out);
        results.push((format!("{} attention", kv_type.name()), out.clone()));
    }
    results
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_or_nan_result_is_named() {
        let expected = ["norm", "product"].map(|name| (name.to_owned(), vec![0.5; 9])).to_vec();
        assert_eq!(first_difference(expected.clone(), &expected), None);
        for wrong in [1e6, f32::NAN] {
            let mut found = expected.clone();
            found[1].1[7] = wrong;
            assert_eq!(first_difference(found, &expected).as_deref(), Some("product"));
        }
    }
}
