//! Builds an expression's tree from its tokens, by recursive descent.

use super::lex::{Token, tokens};
use super::operand::{LiteralSet, Operand};
use super::syntax::{ExpressionError, NESTING_MAX, Node, NodeIndex, Operator};

struct Level {
    operators: &'static [Operator],
    chains: bool,
}

/// The binary operators, loosest first.
const LEVELS: [Level; 6] = {
    use Operator::*;
    [
        Level { operators: &[Or], chains: true },
        Level { operators: &[And], chains: true },
        Level { operators: &[Equal, NotEqual], chains: false },
        Level { operators: &[Less, LessOrEqual, Greater, GreaterOrEqual], chains: false },
        Level { operators: &[Add, Subtract], chains: true },
        Level { operators: &[Multiply, Divide, Remainder], chains: true },
    ]
};

pub(super) fn parse(text: &str) -> Result<Vec<Node>, ExpressionError> {
    let tokens = tokens(text)?;
    let mut parser = Parser { tokens: &tokens, nodes: Vec::new(), nesting: 0 };
    parser.binary(0)?;
    match parser.peek() {
        Token::End => Ok(parser.nodes),
        Token::Integer(_) | Token::Decimal(_) if text[parser.tokens[0].0 - 1..].starts_with('-') => {
            Err(parser.error("a minus that touches a digit is part of the number; add a space"))
        }
        _ => Err(parser.error("expected an operator or the end")),
    }
}

struct Parser<'a> {
    /// Never empty: nothing steps over [`Token::End`].
    tokens: &'a [(usize, Token<'a>)],
    nodes: Vec<Node>,
    nesting: usize,
}

type Parsed = Result<NodeIndex, ExpressionError>;

impl<'a> Parser<'a> {
    fn peek(&self) -> Token<'a> {
        self.tokens[0].1
    }

    fn step(&mut self) {
        self.tokens = &self.tokens[1..];
    }

    fn error(&self, cause: &'static str) -> ExpressionError {
        ExpressionError::Syntax { position: self.tokens[0].0, cause }
    }

    fn add(&mut self, node: Node) -> NodeIndex {
        self.nodes.push(node);
        // Each node takes at least a byte of text, and the text's limit is far below the index's.
        (self.nodes.len() - 1) as NodeIndex
    }

    fn binary(&mut self, depth: usize) -> Parsed {
        let Some(level) = LEVELS.get(depth) else { return self.unary() };
        let mut left = self.binary(depth + 1)?;
        let mut is_first = true;
        loop {
            // `in` is an operator only after an operand, where no name can stand, so it may also name a property.
            let operator = match self.peek() {
                Token::Operator(operator) if level.operators.contains(&operator) => Some(operator),
                Token::Name("in") if level.operators.contains(&Operator::Equal) => None,
                _ => return Ok(left),
            };
            if !is_first && !level.chains {
                return Err(self.error("comparisons do not chain; join them with `&&`"));
            }
            is_first = false;
            self.step();
            let Some(operator) = operator else {
                let set = self.list()?;
                left = self.add(Node::In(left, Box::new(set)));
                continue;
            };
            let right = self.binary(depth + 1)?;
            let is_equality = matches!(operator, Operator::Equal | Operator::NotEqual);
            let wanted = |literal: bool| literal == (operator == Operator::Equal);
            let node = match (&self.nodes[left as usize], &self.nodes[right as usize]) {
                (_, &Node::Boolean(literal)) if is_equality => Node::Is(left, wanted(literal)),
                (&Node::Boolean(literal), _) if is_equality => Node::Is(right, wanted(literal)),
                _ => Node::Binary(operator, left, right),
            };
            left = self.add(node);
        }
    }

    /// Parses the list after `in`. A comma may follow its last literal.
    fn list(&mut self) -> Result<LiteralSet, ExpressionError> {
        if self.peek() != Token::Open {
            return Err(self.error("expected `(`, and then the list for `in`"));
        }
        self.step();
        let mut set = LiteralSet { kind: self.list_item()?.kind(), keys: Default::default() };
        while self.peek() != Token::Close {
            let item = self.list_item()?;
            if item.kind() != set.kind {
                return Err(self.error("a list holds strings or numbers, and not both"));
            }
            set.keys.insert((*item.key()).into());
            self.step();
            match self.peek() {
                Token::Comma => self.step(),
                Token::Close => {}
                _ => return Err(self.error("expected `,` or `)`")),
            }
        }
        self.step();
        Ok(set)
    }

    fn list_item(&self) -> Result<Operand<'a>, ExpressionError> {
        match self.peek() {
            Token::Integer(integer) => Ok(Operand::Integer(integer)),
            Token::Decimal(decimal) => Ok(Operand::Decimal(decimal)),
            Token::String(text) => Ok(Operand::String(text.as_bytes())),
            _ => Err(self.error("expected a number, or a string in double quotes")),
        }
    }

    fn unary(&mut self) -> Parsed {
        let node = match self.peek() {
            Token::Not => Node::Not(self.nested(Self::unary)?),
            Token::Operator(Operator::Subtract) => Node::Negate(self.nested(Self::unary)?),
            Token::Open => {
                let inner = self.nested(|parser| parser.binary(0))?;
                return self.close().map(|()| inner);
            }
            _ => self.atom()?,
        };
        Ok(self.add(node))
    }

    /// Steps over the token that opens a level, and parses what is inside.
    fn nested(&mut self, inside: fn(&mut Self) -> Parsed) -> Parsed {
        if self.nesting == NESTING_MAX {
            return Err(ExpressionError::TooDeep(self.tokens[0].0));
        }
        self.step();
        self.nesting += 1;
        let inner = inside(self);
        self.nesting -= 1;
        inner
    }

    fn atom(&mut self) -> Result<Node, ExpressionError> {
        let node = match self.peek() {
            Token::Integer(integer) => Node::Integer(integer),
            Token::Decimal(decimal) => Node::Decimal(decimal),
            Token::String(text) => Node::String(text.as_bytes().into()),
            Token::Name("true") => Node::Boolean(true),
            Token::Name("false") => Node::Boolean(false),
            // A name is a function only before `(`, where no property can stand, so properties may have these names.
            Token::Name(function) if self.tokens[1].1 == Token::Open => return self.call(function),
            Token::Name(name) => Node::Property(name.into()),
            _ => return Err(self.error("expected a name, a number, a string or `(`")),
        };
        self.step();
        Ok(node)
    }

    fn call(&mut self, function: &str) -> Result<Node, ExpressionError> {
        let node = match function {
            "exists" => Node::Exists(self.name_argument()?),
            "decimal" => Node::AsDecimal(self.name_argument()?),
            "starts_with" => {
                self.step();
                let text = self.nested(|parser| parser.binary(0))?;
                if self.peek() != Token::Comma {
                    return Err(self.error("expected `,` and then the prefix"));
                }
                Node::StartsWith(text, self.nested(|parser| parser.binary(0))?)
            }
            _ => return Err(self.error("the functions are `exists`, `decimal` and `starts_with`")),
        };
        self.close().map(|()| node)
    }

    /// Steps over a function's name and its `(`, and takes the property's name that follows.
    fn name_argument(&mut self) -> Result<Box<str>, ExpressionError> {
        self.tokens = &self.tokens[2..];
        let Token::Name(name) = self.peek() else { return Err(self.error("expected a property's name")) };
        self.step();
        Ok(name.into())
    }

    fn close(&mut self) -> Result<(), ExpressionError> {
        if self.peek() != Token::Close {
            return Err(self.error("expected `)`"));
        }
        self.step();
        Ok(())
    }
}
