//! What a program has posted or confirmed leaves while the program stays busy.
