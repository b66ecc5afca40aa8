//! Confidence intervals.

/// The normal distribution's 97.5th percentile.
const Z: f64 = 1.959_963_984_540_054;

/// The 95% Wilson score interval of a rate. Unlike the normal one, it is not empty at 0 or `trials` successes.
pub fn wilson(successes: usize, trials: usize) -> Option<(f64, f64)> {
    let (hits, n) = (successes as f64, trials as f64);
    let centre = (hits + Z * Z / 2.0) / (n + Z * Z);
    let margin = Z * (hits * (n - hits) / n + Z * Z / 4.0).sqrt() / (n + Z * Z);
    let low = if successes == 0 { 0.0 } else { centre - margin };
    let high = if successes == trials { 1.0 } else { centre + margin };
    (trials > 0).then_some((low, high))
}

/// The mean of at least two values, and the ends of its 95% normal interval.
pub fn mean_interval(values: &[f32]) -> Option<[f32; 3]> {
    let n = values.len() as f32;
    let mean = values.iter().sum::<f32>() / n;
    let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f32>() / (n - 1.0);
    let margin = Z as f32 * (variance / n).sqrt();
    (values.len() > 1).then_some([mean, mean - margin, mean + margin])
}
