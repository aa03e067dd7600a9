//! Walks sorted names as the tree of their prefixes.

/// Of sorted names, the first and the last give the prefix that all have.
pub fn common_prefix_len(first: &[u8], last: &[u8]) -> usize {
    first.iter().zip(last).take_while(|(a, b)| a == b).count()
}

/// Splits items, whose sorted names agree in their first `depth` bytes, by the byte after those.
pub fn branches<'n, T>(
    items: &[T],
    depth: usize,
    name: impl Fn(&T) -> &'n [u8],
) -> impl Iterator<Item = &[T]> {
    items.chunk_by(move |a, b| name(a).get(depth) == name(b).get(depth))
}
