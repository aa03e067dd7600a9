//! The helper's watch on the files that a program uses.
//!
//! Each call that names a file waits until the helper has followed its path. What the path needs of
//! the bundle is asked of the supervisor first, and what it touches makes up the footprint.

mod accesses;
mod roots;
pub(crate) mod trial;
mod walk;

use std::{
    io,
    os::unix::{ffi::OsStrExt, net::UnixStream},
    path::Path,
};

use serde::{Deserialize, Serialize};

use self::{
    accesses::accesses_of,
    walk::{MAX_TOUCHES, Obstacle, Walker},
};
pub(crate) use self::{
    accesses::{Action, FIRST_UNKNOWN_CALL, handed_over},
    roots::{Roots, Shows},
};
use crate::{
    Place, Touch, Usage,
    protocol::{Reply, Request, receive, send},
    sys::Call,
};

/// What a program looked at, with all that it started.
#[derive(Debug, Serialize, Deserialize)]
pub struct Observed {
    pub touches: Vec<Touch>,
    /// Why there may be more, as the end of a sentence that starts with "it".
    pub gap: Option<String>,
}

pub(crate) struct Observer {
    socket: UnixStream,
    walker: Walker,
    /// The supervisor is asked for one thing at a time, so that neither side can fill the socket.
    is_asking: bool,
    /// Why the program can no longer be followed. It then gets all of the bundle.
    blindness: Option<String>,
}

impl Observer {
    pub fn new(socket: &UnixStream, roots: Roots, supplied: Vec<Touch>) -> io::Result<Self> {
        Ok(Self {
            socket: socket.try_clone()?,
            walker: Walker {
                roots,
                supplied: supplied.into_iter().collect(),
                ..Walker::default()
            },
            is_asking: false,
            blindness: None,
        })
    }

    /// Whether a call may go on. If not, it is to be tried again after the next
    /// [`take_supply`](Self::take_supply). `is_waiting` says whether its thread is still there.
    pub fn admits(&mut self, call: &Call, is_waiting: impl Fn() -> bool) -> bool {
        if self.blindness.is_none() {
            match self.follow(call) {
                Ok(()) => return true,
                Err(Obstacle::Needs(need)) => return self.ask(need),
                Err(Obstacle::Blind(_)) if !is_waiting() => return true,
                Err(Obstacle::Blind(why)) => self.blindness = Some(why),
            }
        }
        for place in [Place::Tree, Place::Base] {
            let all = Touch {
                place,
                path: "".into(),
                usage: Usage::Whole,
            };
            if !self.walker.supplied.contains(&all) {
                return self.ask(all);
            }
        }
        true
    }

    fn follow(&mut self, call: &Call) -> Result<(), Obstacle> {
        if !call.is_native {
            return Err(Obstacle::Blind("made 32-bit system calls".into()));
        }
        for access in
            accesses_of(call.number, call.thread, call.arguments).map_err(Obstacle::Blind)?
        {
            self.walker
                .follow(call.thread, &access.path, access.action)?;
        }
        Ok(())
    }

    /// Returns false, since whatever has the need must wait.
    fn ask(&mut self, need: Touch) -> bool {
        if !self.is_asking {
            self.is_asking = true;
            // If the supervisor has gone, the program is about to be killed.
            let _ = send(&self.socket, &Reply::Needs(need), &[]);
        }
        false
    }

    pub fn take_supply(&mut self, supplied: Touch) {
        self.is_asking = false;
        self.walker.supplied.insert(supplied);
    }

    /// Waits until the helper itself may use a path, which it can do while no program runs. Returns
    /// where the path leads.
    pub fn reach(&mut self, path: &Path, action: Action) -> io::Result<Vec<u8>> {
        loop {
            let need =
                match self
                    .walker
                    .follow(std::process::id(), path.as_os_str().as_bytes(), action)
                {
                    Ok(reached) => return Ok(reached.path),
                    Err(Obstacle::Needs(need)) => need,
                    Err(Obstacle::Blind(why)) => return Err(io::Error::other(why)),
                };
            send(&self.socket, &Reply::Needs(need.clone()), &[])?;
            while !self.walker.supplied.contains(&need) {
                if let Request::Supplied(supplied) = receive(&self.socket)?.0 {
                    self.take_supply(supplied);
                }
            }
        }
    }

    /// What lies at a path that has no symlinks in it.
    pub fn shows(&self, path: &[u8]) -> Shows {
        match self.walker.roots.touch(path, Usage::Lookup) {
            Some(touch) => Shows::Files(touch.place, touch.path),
            None => Shows::Private,
        }
    }

    /// Notes what has just been mounted at `target`.
    pub fn cover(&mut self, target: &Path, shows: Shows) -> io::Result<()> {
        let real = self.reach(target, Action::Look)?;
        if shows != self.shows(&real) {
            self.walker.roots.add(&real, shows);
        }
        Ok(())
    }

    /// Says that nothing but the program changes its folders from now on.
    pub fn start_remembering_folders(&mut self) {
        self.walker.known_folders = Some(Default::default());
    }

    pub fn finish(self) -> Observed {
        let mut gap = self.blindness;
        if self.walker.touches.len() >= MAX_TOUCHES {
            gap = Some(format!("used more than {MAX_TOUCHES} paths"));
        }
        Observed {
            touches: Vec::from_iter(self.walker.touches),
            gap,
        }
    }
}
