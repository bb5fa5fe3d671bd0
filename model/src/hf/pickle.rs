//! Parses a Python pickle into plain data. Nothing is imported or run: a call is only recorded.

use std::collections::HashMap;

/// The position of an object in its [`Pickle`]. Objects may be shared, and may refer to themselves.
pub(super) type Id = usize;

#[derive(Debug)]
pub(super) enum Object<'a> {
    Integer(i64),
    Text(&'a str),
    /// A class or function, by its module and name.
    Global(&'a str, &'a str),
    /// A tuple or a list.
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// A function and the tuple of its arguments.
    Call(Id, Id),
    /// A reference to data outside the pickle.
    Persistent(Id),
    /// A value that no tensor depends on, such as `None` or a float.
    Other,
}

pub(super) struct Pickle<'a> {
    objects: Vec<Object<'a>>,
    pub root: Id,
}

impl<'a> Pickle<'a> {
    /// `None` if `bytes` are damaged, or need more than the opcodes that `torch.load(weights_only=True)` knows.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let mut parser = Parser { rest: bytes, ..Parser::default() };
        loop {
            match parser.array()? {
                [b'.'] => return Some(Self { root: parser.stack.pop()?, objects: parser.objects }),
                [opcode] => parser.apply(opcode)?,
            }
        }
    }

    pub fn get(&self, id: Id) -> &Object<'a> {
        &self.objects[id]
    }

    pub fn size(&self, id: Id) -> Option<usize> {
        let &Object::Integer(number) = self.get(id) else { return None };
        number.try_into().ok()
    }

    pub fn text(&self, id: Id) -> Option<&'a str> {
        let &Object::Text(text) = self.get(id) else { return None };
        Some(text)
    }

    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        let Object::Sequence(items) = self.get(id) else { return None };
        Some(items)
    }

    /// The name of a class or function of `module`.
    pub fn global(&self, id: Id, module: &str) -> Option<&'a str> {
        let &Object::Global(its_module, name) = self.get(id) else { return None };
        (its_module == module).then_some(name)
    }

    /// The name and arguments of a call to a function of `module`.
    pub fn call(&self, id: Id, module: &str) -> Option<(&'a str, &[Id])> {
        let &Object::Call(function, arguments) = self.get(id) else { return None };
        self.global(function, module).zip(self.sequence(arguments))
    }
}

#[derive(Default)]
struct Parser<'a> {
    rest: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    /// The height of the stack at each open MARK.
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl<'a> Parser<'a> {
    fn apply(&mut self, opcode: u8) -> Option<()> {
        match opcode {
            // PROTO
            0x80 => _ = self.take(1)?,
            // MARK
            b'(' => self.marks.push(self.stack.len()),
            // BINPUT, LONG_BINPUT
            b'q' | b'r' => {
                let key = self.unsigned(if opcode == b'q' { 1 } else { 4 })?;
                self.memo.insert(key, *self.stack.last()?);
            }
            // BINGET, LONG_BINGET
            b'h' | b'j' => {
                let key = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key)?);
            }
            // BUILD sets attributes, such as a state dict's `_metadata`.
            b'b' => _ = self.stack.pop()?,
            // APPEND, SETITEM, APPENDS, SETITEMS
            b'a' | b's' | b'e' | b'u' => {
                let added = match opcode {
                    b'a' => self.pop(1)?,
                    b's' => self.pop(2)?,
                    _ => self.pop_to_mark()?,
                };
                if let Object::Sequence(items) | Object::Dict(items) = &mut self.objects[*self.stack.last()?] {
                    items.extend(added);
                }
            }
            _ => {
                let object = self.new_object(opcode)?;
                self.stack.push(self.objects.len());
                self.objects.push(object);
            }
        }
        Some(())
    }

    fn new_object(&mut self, opcode: u8) -> Option<Object<'a>> {
        Some(match opcode {
            // NONE, NEWTRUE, NEWFALSE, EMPTY_SET
            b'N' | 0x88 | 0x89 | 0x8f => Object::Other,
            // BINFLOAT
            b'G' => self.take(8).map(|_| Object::Other)?,
            // BININT1, BININT2, BININT
            b'K' => Object::Integer(u8::from_le_bytes(self.array()?).into()),
            b'M' => Object::Integer(u16::from_le_bytes(self.array()?).into()),
            b'J' => Object::Integer(i32::from_le_bytes(self.array()?).into()),
            // LONG1, in two's complement.
            0x8a => {
                let length = self.unsigned(1)?;
                let digits = self.take(length)?;
                let sign = if digits.last() >= Some(&0x80) { -1 } else { 0 };
                let number = digits.iter().rfold(sign, |number: i64, &digit| (number << 8) | i64::from(digit));
                if length <= 8 { Object::Integer(number) } else { Object::Other }
            }
            // SHORT_BINSTRING, BINUNICODE
            b'U' | b'X' => {
                let length = self.unsigned(if opcode == b'U' { 1 } else { 4 })?;
                str::from_utf8(self.take(length)?).map_or(Object::Other, Object::Text)
            }
            // GLOBAL
            b'c' => Object::Global(self.line()?, self.line()?),
            // EMPTY_DICT, EMPTY_TUPLE, EMPTY_LIST, TUPLE, TUPLE1 to TUPLE3
            b'}' => Object::Dict(Vec::new()),
            b')' | b']' => Object::Sequence(Vec::new()),
            b't' => Object::Sequence(self.pop_to_mark()?),
            0x85..=0x87 => Object::Sequence(self.pop(usize::from(opcode - 0x84))?),
            // BINPERSID
            b'Q' => Object::Persistent(self.stack.pop()?),
            // REDUCE, NEWOBJ
            b'R' | 0x81 => {
                let arguments = self.stack.pop()?;
                let function = self.stack.pop()?;
                match self.objects[function] {
                    Object::Global("collections", "OrderedDict") => Object::Dict(Vec::new()),
                    _ => Object::Call(function, arguments),
                }
            }
            _ => return None,
        })
    }

    fn pop(&mut self, count: usize) -> Option<Vec<Id>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<Id>> {
        let mark = self.marks.pop()?;
        self.pop(self.stack.len().checked_sub(mark)?)
    }

    fn take(&mut self, bytes: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..bytes)
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    /// A little-endian number of so many `bytes`.
    fn unsigned(&mut self, bytes: usize) -> Option<usize> {
        Some(self.take(bytes)?.iter().rfold(0, |number, &digit| (number << 8) | usize::from(digit)))
    }

    fn line(&mut self) -> Option<&'a str> {
        let length = self.rest.iter().position(|&byte| byte == b'\n')?;
        str::from_utf8(&self.take(length + 1)?[..length]).ok()
    }
}
