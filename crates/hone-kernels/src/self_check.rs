//! A start-up comparison with the scalar kernels, against CPUs and emulators that misreport or miscompute.

use crate::{BLOCK, Error, Format, Int8Block, Isa, Kernels, KvCache, KvShape, KvType, LinearInput, Segment};

const TOKENS: usize = 5;
const WIDTH: usize = 2 * BLOCK;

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

    kernels.rms_norm(&x, &x, 1e-5, &mut out);
    results.push(("norm".to_owned(), out.clone()));

    let mut int8 = vec![Int8Block::default(); x.len() / BLOCK];
    kernels.quantize(&x, &mut int8);
    let weights = values(WIDTH * WIDTH);
    for (format, bytes) in Format::ALL.into_iter().filter_map(|format| Some((format, format.encode(&weights)?))) {
        let matrix = kernels.pack(format, WIDTH, WIDTH, &bytes);
        kernels.gated_linear(LinearInput { tokens: TOKENS, floats: &x, int8: &int8 }, &matrix, &matrix, &mut out);
        results.push((format!("{format} product"), out.clone()));
    }

    let mut cache = KvCache::new(KvType::F16, &[KvShape { heads: 2, head_dim: BLOCK }]);
    cache.grow_to(1);
    x.chunks(WIDTH).enumerate().for_each(|(position, row)| cache.write(0, &[0], position, row, row));
    kernels.attention(&cache, 0, &[Segment { start: 0, len: TOKENS, pages: vec![0] }], 0.2, &x, &mut out);
    results.push(("attention".to_owned(), out));
    results
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_or_nan_result_is_named() {
        let expected = results(&Kernels::unchecked(Isa::SCALAR, 1).unwrap());
        assert_eq!(first_difference(expected.clone(), &expected), None);
        for wrong in [1e6, f32::NAN] {
            let mut found = expected.clone();
            found[5].1[7] = wrong;
            assert_eq!(first_difference(found, &expected).as_deref(), Some("Q4_0 product"));
        }
    }
}
