package config

import (
	"errors"
	"fmt"
	"regexp"
	"regexp/syntax"
	"strings"
	"sync"
	"unicode"

	"mvdan.cc/sh/v3/pattern"
)

// Glob is a case-insensitive fnmatch pattern for a whole text, in which * also matches / and
// line breaks. The zero value is not set.
type Glob struct {
	text string
	// words are in every text that matches. Most texts lack one, and never meet the regexp.
	words  []string
	start  string
	regexp func() *regexp.Regexp
}

// NewGlob checks a pattern.
func NewGlob(text string) (Glob, error) {
	if text == "" {
		return Glob{}, errors.New("the pattern is empty")
	}
	var tree *syntax.Regexp
	expr, err := pattern.Regexp(text, pattern.EntireString)
	if expr = "(?is)" + expr; err == nil {
		tree, err = syntax.Parse(expr, syntax.Perl)
	}
	if err != nil {
		return Glob{}, fmt.Errorf("%q is not a valid pattern: %w", text, err)
	}
	g := Glob{text: text, regexp: sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(expr) })}
	for i, part := range tree.Sub {
		if tree.Op == syntax.OpConcat && part.Op == syntax.OpLiteral {
			words := strings.FieldsFunc(string(part.Rune), func(c rune) bool { return c == ' ' || c > unicode.MaxASCII })
			if g.words = append(g.words, words...); i == 1 && len(words) > 0 && strings.HasPrefix(string(part.Rune), words[0]) { // after the ^
				g.start = Fold(words[0])
			}
		}
	}
	return g, nil
}

// IsZero reports whether the pattern is not set.
func (g Glob) IsZero() bool { return g.regexp == nil }

// Match reports whether the pattern is set and matches all of text.
func (g Glob) Match(text string) bool { return g.MayMatch(text) && g.regexp().MatchString(text) }

// MayMatch is a quick test. If it fails, the pattern matches nothing that is put together from
// parts of text with spaces between them.
func (g Glob) MayMatch(text string) bool {
	for _, word := range g.words {
		if !containsFold(text, word) {
			// Only these two letters outside ASCII are another case of one inside it.
			return strings.Contains(text, "\u212a") || strings.Contains(text, "\u017f")
		}
	}
	return !g.IsZero()
}

// Start returns what Fold(text) begins with for every text that matches. It may be empty.
func (g Glob) Start() string { return g.start }

// Fold gives one spelling to all that a pattern takes for the same ASCII letter.
func Fold(text string) string { return strings.ToLower(strings.ToUpper(text)) }

func containsFold(text, word string) bool {
	const lower = 'a' - 'A'
	last := len(word) - 1
	for i := range len(text) - last {
		if text[i]|lower == word[0]|lower && text[i+last]|lower == word[last]|lower && strings.EqualFold(text[i:i+len(word)], word) {
			return true
		}
	}
	return false
}

func (g Glob) String() string { return g.text }

// MarshalText returns the pattern as it was written.
func (g Glob) MarshalText() ([]byte, error) { return []byte(g.text), nil }

// UnmarshalText checks a pattern.
func (g *Glob) UnmarshalText(text []byte) (err error) {
	*g, err = NewGlob(string(text))
	return err
}
