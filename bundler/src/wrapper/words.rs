//! Splits a line of a command or a script, in whatever language, into words that may name files.

const QUOTES: [char; 2] = ['"', '\''];

pub(super) struct Word<'a> {
    pub text: &'a str,
    /// The parts of the line on either side.
    before: &'a str,
    after: &'a str,
}

/// The braces and the dollar keep a variable together with the path that it starts.
fn is_path_character(c: char) -> bool {
    c.is_alphanumeric() || "_-+.@/${}".contains(c)
}

pub(super) fn words(line: &str) -> Vec<Word<'_>> {
    let mut words = Vec::new();
    let mut end = 0;
    while let Some(gap) = line[end..].find(is_path_character) {
        let start = end + gap;
        end = line[start..]
            .find(|c| !is_path_character(c))
            .map_or(line.len(), |length| start + length);
        let before = &line[..start];
        let mut text = &line[start..end];
        // The shell writes a variable's default as `${NAME:-default}`.
        if before.ends_with(':')
            && let Some(default) = text.strip_prefix('-')
        {
            text = default.trim_end_matches('}');
        }
        words.push(Word {
            text,
            before,
            after: &line[end..],
        });
    }
    words
}

impl Word<'_> {
    /// A variable may hold the slash too, as in `${FOLDER}name`.
    pub fn file_name(&self) -> &str {
        self.text.rsplit(['/', '}']).next().unwrap_or_default()
    }

    /// Whether it names a program of the system. `"$HERE"/bin/test` only ends like such a path.
    pub fn is_system_path(&self) -> bool {
        let lead = self.before.trim_end_matches(QUOTES);
        let starts_a_path = lead.is_empty() || lead.ends_with([' ', '\t', '=', '(', '[']);
        starts_a_path && (self.text.starts_with("/usr/") || self.text.starts_with("/bin/"))
    }

    /// Whether it could as well be prose or a command of the shell, as `test` could.
    pub fn is_ordinary(&self) -> bool {
        self.text.chars().all(|c| c.is_ascii_lowercase())
    }

    /// Whether it is all of a string, or all that a variable is given.
    pub fn is_whole_value(&self) -> bool {
        let is_quoted = self.before.ends_with(QUOTES) && self.after.starts_with(QUOTES);
        is_quoted || self.before.ends_with('=')
    }

    /// Whether it is the first word of a command, or of a variable's value.
    pub fn leads_command(&self) -> bool {
        let before = self.before.trim_end_matches([' ', '\t', '"', '\'']);
        before.is_empty() || before.ends_with(['=', ':', ';', '&', '|', '(', '`'])
    }

    /// Whether Python would load it as a module.
    pub fn is_module(&self) -> bool {
        let before = self.before.trim_matches([' ', '\t', '"', '\'']);
        before == "import" || before == "from" || before.ends_with("-m")
    }
}
