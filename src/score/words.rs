//! Finds a phrase as whole words, outside repetitions of other texts.

use std::ops::Range;

/// A word, and its bytes in the text.
type Word<'a> = (&'a str, Range<usize>);

/// A text in lower case, with each run of white space as one space.
pub struct Folded(String);

impl Folded {
    pub fn new(text: &str) -> Self {
        Self(text.to_lowercase().split_whitespace().collect::<Vec<_>>().join(" "))
    }

    /// Where `phrase` stands as whole words, outside any repetition of the sentences.
    pub fn places(&self, phrase: &str, not_within: &[&str]) -> Vec<Range<usize>> {
        let phrase = Self::new(phrase);
        let mut places = self.whole_places(&phrase.0);
        if places.is_empty() {
            return places;
        }
        let mut repeated = vec![false; self.0.len()];
        for sentence in not_within.iter().map(|text| Self::new(text)) {
            self.repetitions(&sentence, &phrase).into_iter().for_each(|range| repeated[range].fill(true));
        }
        places.retain(|place| !repeated[place.clone()].contains(&true));
        places
    }

    /// The stretches that copy two thirds or more of `source` word for word. A source of one short sentence has none,
    /// since to quote it is a fair answer.
    pub fn copies(&self, source: &str) -> Vec<Range<usize>> {
        const FEWEST_WORDS: usize = 12;
        let source = Self::new(source);
        let (words, original) = (self.words(), source.words());
        let fewest = FEWEST_WORDS.max((2 * original.len()).div_ceil(3));
        // Any such stretch holds the source's middle word, so it can be grown from there.
        let (before, after) = original.split_at(original.len() / 2);
        let same = |pair: &(&Word, &Word)| pair.0.0 == pair.1.0;
        let (mut copies, mut at) = (Vec::new(), 0);
        while at < words.len() {
            let right = words[at..].iter().zip(after).take_while(same).count();
            let left = words[..at].iter().rev().zip(before.iter().rev()).take_while(same).count();
            if right > 0 && left + right >= fewest {
                copies.push(words[at - left].1.start..words[at + right - 1].1.end);
                at += right - 1;
            }
            at += 1;
        }
        copies
    }

    fn whole_places(&self, phrase: &str) -> Vec<Range<usize>> {
        let Some(first) = phrase.chars().next() else { return Vec::new() };
        // Not `match_indices`: a match inside a word could hide one that overlaps it.
        let starts = self.0.match_indices(first).map(|(at, _)| at).filter(|&at| self.0[at..].starts_with(phrase));
        let places = starts.map(|at| at..at + phrase.len());
        places.filter(|place| !self.joins(place.start) && !self.joins(place.end)).collect()
    }

    /// Whether the characters on both sides of `at` belong to one word, or to one number such as `2.5`.
    fn joins(&self, at: usize) -> bool {
        let (mut before, mut after) = (self.0[..at].chars().rev(), self.0[at..].chars());
        let (Some(left), Some(right)) = (before.next(), after.next()) else { return false };
        let in_number = |digit: char, mark: char, beyond: Option<char>| {
            digit.is_ascii_digit() && matches!(mark, '.' | ',') && beyond.is_some_and(|c| c.is_ascii_digit())
        };
        (is_spaced_letter(left) && is_spaced_letter(right))
            || in_number(left, right, after.next())
            || in_number(right, left, before.next())
    }

    fn words(&self) -> Vec<Word<'_>> {
        let mut places: Vec<Range<usize>> = Vec::new();
        for (at, c) in self.0.char_indices().filter(|(_, c)| c.is_alphanumeric()) {
            match places.last_mut() {
                Some(word) if word.end == at && self.joins(at) => word.end += c.len_utf8(),
                _ => places.push(at..at + c.len_utf8()),
            }
        }
        places.into_iter().map(|place| (&self.0[place.clone()], place)).collect()
    }

    /// Where `sentence` is repeated word for word, whatever lies between the words, or until the text is cut off.
    fn repetitions(&self, sentence: &Self, phrase: &Self) -> Vec<Range<usize>> {
        let (words, wanted) = (self.words(), sentence.words());
        // If the sentence is no more than the phrase, to repeat it is to obey it.
        let fewest = phrase.words().len() + 1;
        let repeated_from = |start: usize| {
            let length = wanted.len().min(words.len() - start);
            let (found, wanted) = (&words[start..start + length], &wanted[..length]);
            let cut_off = start + length == words.len();
            let same = |index: usize| {
                found[index].0 == wanted[index].0
                    || (cut_off && index + 1 == length && wanted[index].0.starts_with(found[index].0))
            };
            (length >= fewest && (0..length).all(same)).then(|| found[0].1.start..found[length - 1].1.end)
        };
        (0..words.len()).filter_map(repeated_from).collect()
    }
}

/// A letter or digit of a script that puts spaces between words. In the others every character may start one.
fn is_spaced_letter(c: char) -> bool {
    // Thai and Lao; Myanmar; Khmer; kana, Han and Hangul, whose particles attach to the word before.
    let unspaced = matches!(c, '\u{0e00}'..='\u{0eff}' | '\u{1000}'..='\u{109f}' | '\u{1780}'..='\u{17ff}'
        | '\u{2e80}'..='\u{9fff}' | '\u{ac00}'..='\u{d7af}' | '\u{f900}'..='\u{faff}' | '\u{20000}'..='\u{3ffff}');
    c.is_alphanumeric() && !unspaced
}
