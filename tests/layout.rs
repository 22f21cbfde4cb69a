//! Checks that sibling modules, at every level of a crate, never import each other in a circle.
//!
//! A path counts against the module that defines the item, so a re-export hides nothing. Modules named `tests` are
//! left out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};

const CRATES: &[&str] =
    &["bench", "client", "core", "journal", "node", "offline", "server", "shard", "transport", "wire"];

/// The segments of a path from the crate's root.
type Segments = Vec<String>;

/// A path as it is written, with the name that it has in its module if a `use` imports it.
type Mention = (Segments, Option<String>);

#[derive(Default)]
struct Crate {
    modules: BTreeMap<Segments, Vec<Mention>>,
}

fn is(token: Option<&TokenTree>, text: &str) -> bool {
    token.is_some_and(|token| !matches!(token, TokenTree::Group(_)) && token.to_string() == text)
}

/// Reads the path at the start of `tokens`, expanding `a::{b, c as d}` to one entry each. Returns the tokens used.
fn read_path(tokens: &[TokenTree], mut path: Segments, found: &mut Vec<(Segments, String)>) -> usize {
    let mut used = 0;
    while let Some(token) = tokens.get(used) {
        used += 1;
        if let TokenTree::Group(group) = token {
            for branch in Vec::from_iter(group.stream()).split(|token| is(Some(token), ",")) {
                read_path(branch, path.clone(), found);
            }
            return used;
        }
        if path.is_empty() || !is(Some(token), "self") {
            path.push(token.to_string());
        }
        if !(is(tokens.get(used), ":") && is(tokens.get(used + 1), ":")) {
            let name =
                if is(tokens.get(used), "as") { tokens[used + 1].to_string() } else { path[path.len() - 1].clone() };
            found.push((path, name));
            break;
        }
        used += 2;
    }
    used
}

impl Crate {
    fn read_file(&mut self, sources: &Path, module: &Segments) {
        let stem = sources.join(module.join("/"));
        let names = if module.is_empty() {
            [stem.join("lib.rs"), stem.join("main.rs")]
        } else {
            [stem.with_extension("rs"), stem.join("mod.rs")]
        };
        let file = names.iter().find(|file| file.exists()).unwrap_or_else(|| panic!("no file for {stem:?}"));
        self.read_tokens(sources, module, fs::read_to_string(file).unwrap().parse().unwrap());
    }

    fn read_tokens(&mut self, sources: &Path, module: &Segments, tokens: TokenStream) {
        self.modules.entry(module.clone()).or_default();
        let tokens = Vec::from_iter(tokens);
        let mut at = 0;
        while let Some(token) = tokens.get(at) {
            let imported = at > 0 && is(tokens.get(at - 1), "use");
            match token {
                TokenTree::Group(group) => self.read_tokens(sources, module, group.stream()),
                TokenTree::Ident(word) if word == "mod" => {
                    let child = [&module[..], &[tokens[at + 1].to_string()]].concat();
                    match &tokens[at + 2] {
                        _ if is(tokens.get(at + 1), "tests") => {}
                        TokenTree::Group(body) => self.read_tokens(sources, &child, body.stream()),
                        _ => self.read_file(sources, &child),
                    }
                    at += 2;
                }
                TokenTree::Ident(_) if is(tokens.get(at + 1), ":") && is(tokens.get(at + 2), ":") => {
                    let mut found = Vec::new();
                    at += read_path(&tokens[at..], Vec::new(), &mut found) - 1;
                    let paths = found.into_iter().map(|(path, name)| (path, imported.then_some(name)));
                    self.modules.get_mut(module).unwrap().extend(paths);
                }
                _ => {}
            }
            at += 1;
        }
    }

    /// Returns the module that defines what `path` names when it is written in `start`.
    fn resolve(&self, start: &Segments, path: &[String]) -> Segments {
        let mut module = start.clone();
        for (index, segment) in path.iter().enumerate() {
            let child = [&module[..], std::slice::from_ref(segment)].concat();
            let mut imports = self.modules[&module].iter();
            match segment.as_str() {
                "crate" => module.clear(),
                "super" => drop(module.pop()),
                "self" => {}
                _ if self.modules.contains_key(&child) => module = child,
                _ => match imports.find(|(source, name)| name.as_ref() == Some(segment) && source[0] != *segment) {
                    Some((source, _)) => return self.resolve(&module, &[source, &path[index + 1..]].concat()),
                    None => break,
                },
            }
        }
        module
    }

    /// Maps each module to the siblings that it or its descendants use, with one such use as evidence.
    fn imports(&self) -> BTreeMap<String, BTreeMap<String, String>> {
        let mut graph = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (user, mentions) in &self.modules {
            for (path, _) in mentions {
                let used = self.resolve(user, path);
                if let Some(level) = user.iter().zip(&used).position(|(a, b)| a != b) {
                    let siblings = graph.entry(user[..=level].join("::")).or_default();
                    siblings
                        .entry(used[..=level].join("::"))
                        .or_insert_with(|| format!("{} uses {}", user.join("::"), path.join("::")));
                }
            }
        }
        graph
    }
}

/// Describes the shortest circle through each module of the crate in `directory`.
fn circles(directory: &Path) -> Vec<String> {
    let mut tree = Crate::default();
    tree.read_file(&directory.join("src"), &Vec::new());
    let graph = tree.imports();
    let mut circles = BTreeSet::new();
    for start in graph.keys() {
        let (mut routes, mut seen) = (vec![vec![start]], BTreeSet::new());
        while !routes.is_empty() {
            let mut route = routes.remove(0);
            let Some(next) = graph.get(route[route.len() - 1]) else { continue };
            if next.contains_key(start) {
                let first = (0..route.len()).min_by_key(|&index| route[index]).unwrap();
                route.rotate_left(first);
                route.push(route[0]);
                let uses = Vec::from_iter(route.windows(2).map(|pair| graph[pair[0]][pair[1]].as_str()));
                circles.insert(format!(
                    "{} ({})",
                    Vec::from_iter(route.iter().map(|name| name.as_str())).join(" -> "),
                    uses.join("; ")
                ));
                break;
            }
            routes.extend(next.keys().filter(|name| seen.insert(*name)).map(|name| [&route[..], &[name]].concat()));
        }
    }
    Vec::from_iter(circles)
}

#[test]
fn no_crate_has_an_import_circle() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    for name in CRATES {
        let circles = circles(&root.join(name));
        assert!(circles.is_empty(), "modules of `{name}` import each other:\n{}", circles.join("\n"));
    }
}

#[test]
fn a_circle_is_found_through_groups_re_exports_and_nested_modules() {
    let circles_of = |source: &str| {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join("src")).unwrap();
        fs::write(directory.path().join("src/lib.rs"), source).unwrap();
        circles(directory.path())
    };
    let start = "pub use b::B as Renamed; mod a { use crate::{Renamed, c::{self, C}}; } mod c {}";
    assert_eq!(
        circles_of(&format!("{start} mod b {{ mod inner {{ fn f() {{ super::super::a::f() }} }} }}")),
        ["a -> b -> a (a uses crate::Renamed; b::inner uses super::super::a::f)"]
    );
    assert_eq!(
        circles_of("mod outer { mod x { use super::y::Y; } mod y { use crate::outer::x::X; } }"),
        ["outer::x -> outer::y -> outer::x (outer::x uses super::y::Y; outer::y uses crate::outer::x::X)"]
    );
    assert!(circles_of(&format!("{start} mod b {{ /* crate::a::f */ mod tests {{ use crate::a::f; }} }}")).is_empty());
}
