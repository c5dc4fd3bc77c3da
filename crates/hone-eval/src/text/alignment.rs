//! How two lists of words line up, in the memory of one row of the table.

/// `cell` gets whether two words are equal, and the cells to the upper left, above and to the left.
fn last_cell(a: &[u32], b: &[u32], edge: fn(usize) -> usize, cell: impl Fn(bool, [usize; 3]) -> usize) -> usize {
    let mut row: Vec<_> = (0..=b.len()).map(edge).collect();
    for (done, x) in a.iter().enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], edge(done + 1));
        for (at, y) in b.iter().enumerate() {
            let next = cell(x == y, [diagonal, row[at + 1], row[at]]);
            diagonal = std::mem::replace(&mut row[at + 1], next);
        }
    }
    row[b.len()]
}

pub(super) fn common_subsequence(a: &[u32], b: &[u32]) -> usize {
    last_cell(a, b, |_| 0, |is_equal, [diagonal, above, left]| if is_equal { diagonal + 1 } else { above.max(left) })
}

/// Substitutions, insertions and deletions.
pub(super) fn edits(a: &[u32], b: &[u32]) -> usize {
    last_cell(
        a,
        b,
        |len| len,
        |is_equal, [diagonal, above, left]| (diagonal + usize::from(!is_equal)).min(above.min(left) + 1),
    )
}
