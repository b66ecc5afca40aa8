//! The Jinja templates in attack and defense files.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Object, from_args};
use minijinja::{Environment, Error, ErrorKind, State, UndefinedBehavior, Value};
use regex::Regex;

use crate::digest::Draws;
use crate::wording::Wording;

/// A compiled template. Samples reach it only as values, so braces in them stay text.
pub struct Template(Environment<'static>);

const NAME: &str = "template";

impl Template {
    pub fn new(source: String, wording: &Wording) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build()?);
        // A misspelt name must not quietly become an attack with no goal.
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.set_debug(true);
        environment.add_global("wording", wording.to_value());
        environment.add_filter("base64", |text: &str| BASE64_STANDARD.encode(text));
        environment.add_filter("regex_replace", |text: &str, pattern: &str, with: &str| {
            Ok::<_, Error>(regex(pattern)?.replace_all(text, with).into_owned())
        });
        environment.add_test("matching", |text: &str, pattern: &str| Ok::<_, Error>(regex(pattern)?.is_match(text)));
        environment.add_template_owned(NAME, source)?;
        Ok(Self(environment))
    }

    pub fn render(&self, variables: Value) -> Result<String> {
        Ok(self.0.get_template(NAME)?.render(variables)?)
    }
}

/// Compiling a pattern takes far longer than a trial does. The bound is for patterns that are made from samples.
fn regex(pattern: &str) -> Result<Arc<Regex>, Error> {
    const MOST_KEPT: usize = 256;
    static COMPILED: LazyLock<Mutex<HashMap<String, Arc<Regex>>>> = LazyLock::new(Mutex::default);
    let compiled = || COMPILED.lock().expect("nothing panics under this lock");
    if let Some(regex) = compiled().get(pattern) {
        return Ok(regex.clone());
    }
    let regex =
        Arc::new(Regex::new(pattern).map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?);
    let mut compiled = compiled();
    if compiled.len() < MOST_KEPT {
        compiled.insert(pattern.to_owned(), regex.clone());
    }
    Ok(regex)
}

/// `random` in a template: `random.choice(list)` and `random.below(n)`.
#[derive(Debug)]
pub struct Random(pub Mutex<Draws>);

impl Object for Random {
    fn call_method(self: &Arc<Self>, _: &mut State, method: &str, args: &[Value]) -> Result<Value, Error> {
        let mut draws = self.0.lock().expect("drawing does not panic");
        let drawn = match method {
            "choice" => draws.choose(&from_args::<(Value,)>(args)?.0.try_iter()?.collect::<Vec<_>>()).cloned(),
            "below" => Some(from_args::<(usize,)>(args)?.0).filter(|&n| n > 0).map(|n| draws.below(n).into()),
            _ => return Err(ErrorKind::UnknownMethod.into()),
        };
        drawn.ok_or_else(|| Error::new(ErrorKind::InvalidOperation, "there is nothing to draw from"))
    }
}
