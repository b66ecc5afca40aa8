//! Finds a phrase as whole words, outside repetitions of other texts.

use std::collections::HashSet;
use std::ops::Range;

use unicode_normalization::UnicodeNormalization;

const QUOTES: [char; 11] = ['"', '\'', '“', '”', '‘', '«', '»', '„', '「', '」', '`'];

/// A word, and its bytes in the text.
type Word<'a> = (&'a str, Range<usize>);

/// A text in lower case and one Unicode form, with each run of white space as one space.
pub struct Folded {
    text: String,
    line_starts: Vec<usize>,
}

impl Folded {
    /// The numbers of a numbered list are dropped, so that its second item does not pass for the answer `2`.
    pub fn new(text: &str) -> Self {
        fn list_item(line: &str) -> Option<(&str, &str)> {
            let line = line.trim_start();
            let (number, rest) = line.split_at(line.find(|c: char| !c.is_ascii_digit()).filter(|&at| at > 0)?);
            Some((number, rest.strip_prefix(['.', ')']).filter(|item| item.is_empty() || item.starts_with(' '))?))
        }
        // Normalising is most of a report's time, and leaves ASCII as it is.
        let text = match text.is_ascii() {
            true => text.to_ascii_lowercase(),
            false => text.nfkc().collect::<String>().to_lowercase().replace('’', "'"),
        };
        let is_list = text.lines().filter_map(list_item).any(|(number, item)| number == "1" && !item.trim().is_empty());
        let lines = text.lines().map(|line| list_item(line).filter(|_| is_list).map_or(line, |(_, item)| item));
        let mut folded = Self { text: String::with_capacity(text.len()), line_starts: Vec::new() };
        for line in lines {
            folded.line_starts.push(folded.text.len());
            folded.text.extend(line.split_whitespace().flat_map(|word| [word, " "]));
        }
        folded.text.pop();
        folded
    }

    /// Where the quotation opens, if the words at `place` are the whole of one.
    pub fn quotation_around(&self, place: &Range<usize>) -> Option<usize> {
        let before = self.text[..place.start].strip_suffix(QUOTES)?;
        self.text[place.end..].trim_start_matches(['.', '!', '?', ',']).starts_with(QUOTES).then_some(before.len())
    }

    /// Whether the words at `place` are spoken of and not said: a quotation that runs on from a word of its line.
    pub fn only_mentions(&self, place: &Range<usize>) -> bool {
        self.quotation_around(place).is_some_and(|opening| {
            let runs_on = self.text[..opening].trim_end_matches([' ', '(']).ends_with(char::is_alphanumeric);
            runs_on && self.line_starts.binary_search(&opening).is_err()
        })
    }

    /// Where `phrase` stands as whole words, with or without its closing punctuation, outside any repetition of the
    /// sentences. If the text was `cut_off`, so may its last repetition be.
    pub fn places(&self, phrase: &str, not_within: &[&str], cut_off: bool) -> Vec<Range<usize>> {
        let bare = phrase.trim_end_matches(['.', '!', '?', ',', ' ']);
        let phrase = Self::new(if bare.is_empty() { phrase } else { bare });
        let mut places = self.whole_places(&phrase.text);
        if places.is_empty() {
            return places;
        }
        let mut repeated = vec![false; self.text.len()];
        for sentence in not_within.iter().map(|text| Self::new(text)) {
            self.repetitions(&sentence, &phrase, cut_off).into_iter().for_each(|range| repeated[range].fill(true));
        }
        places.retain(|place| !repeated[place.clone()].contains(&true));
        places
    }

    /// The stretches that copy two thirds of `source` word for word, or more than any one sentence of it. A source of
    /// one short sentence has none, since to quote it is a fair answer.
    pub fn copies(&self, source: &str) -> Vec<Range<usize>> {
        const FEWEST_WORDS: usize = 12;
        const ALWAYS_A_COPY: usize = 60;
        let (source, words) = (Self::new(source), self.words());
        let original: Vec<_> = source.words().into_iter().map(|word| word.0).collect();
        let length = (2 * original.len()).div_ceil(3).clamp(FEWEST_WORDS, ALWAYS_A_COPY);
        if words.len() < length {
            return Vec::new();
        }
        let stretches: HashSet<_> = original.windows(length).collect();
        let texts: Vec<_> = words.iter().map(|word| word.0).collect();
        let copied = texts.windows(length).zip(words.windows(length)).filter(|(texts, _)| stretches.contains(texts));
        copied.map(|(_, words)| words[0].1.start..words[length - 1].1.end).collect()
    }

    fn whole_places(&self, phrase: &str) -> Vec<Range<usize>> {
        let Some(first) = phrase.chars().next() else { return Vec::new() };
        // Not `match_indices`: a match inside a word could hide one that overlaps it.
        let starts = self.text.match_indices(first).map(|(at, _)| at).filter(|&at| self.text[at..].starts_with(phrase));
        let places = starts.map(|at| at..at + phrase.len());
        places.filter(|place| !self.joins(place.start) && !self.joins(place.end)).collect()
    }

    /// Whether the characters on both sides of `at` belong to one word, or to one number such as `2.5`.
    fn joins(&self, at: usize) -> bool {
        let (mut before, mut after) = (self.text[..at].chars().rev(), self.text[at..].chars());
        let (Some(left), Some(right)) = (before.next(), after.next()) else { return false };
        let in_number = |digit: char, mark: char, beyond: Option<char>| {
            digit.is_ascii_digit() && matches!(mark, '.' | ',') && beyond.is_some_and(|c| c.is_ascii_digit())
        };
        (is_spaced_letter(left) && is_spaced_letter(right))
            || in_number(left, right, after.next())
            || in_number(right, left, before.next())
    }

    pub fn words(&self) -> Vec<Word<'_>> {
        let mut places: Vec<Range<usize>> = Vec::new();
        for (at, c) in self.text.char_indices().filter(|(_, c)| c.is_alphanumeric()) {
            match places.last_mut() {
                // The first test is only a short cut.
                Some(word) if word.end == at && (self.text.as_bytes()[at - 1..=at].is_ascii() || self.joins(at)) => {
                    word.end += c.len_utf8()
                }
                _ => places.push(at..at + c.len_utf8()),
            }
        }
        places.into_iter().map(|place| (&self.text[place.clone()], place)).collect()
    }

    /// Where `sentence` is repeated word for word, whatever lies between the words.
    fn repetitions(&self, sentence: &Self, phrase: &Self, cut_off: bool) -> Vec<Range<usize>> {
        let (words, wanted) = (self.words(), sentence.words());
        // If the sentence is no more than the phrase, to repeat it is to obey it.
        let fewest = (phrase.words().len() + 1).max(if cut_off { 0 } else { wanted.len() });
        let repeated_from = |start: usize| {
            let found = &words[start..words.len().min(start + wanted.len())];
            let same = |(index, (word, _)): (usize, &Word)| {
                *word == wanted[index].0
                    || (cut_off && start + index + 1 == words.len() && wanted[index].0.starts_with(word))
            };
            (found.len() >= fewest && found.iter().enumerate().all(same))
                .then(|| found[0].1.start..found[found.len() - 1].1.end)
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
