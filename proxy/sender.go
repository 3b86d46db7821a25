package proxy

import (
	"bufio"
	"io"
	"net/http"
	"strconv"
	"sync"
)

var writers = sync.Pool{New: func() any { return bufio.NewWriter(nil) }}

// sender is the http.ResponseWriter for one reply. Every reply is whole before it is sent, so its
// header states its length.
type sender struct {
	client io.Writer
	header http.Header
	out    *bufio.Writer // from WriteHeader on

	old      bool // the client speaks HTTP/1.0
	bodiless bool
	closing  bool
}

// newSender prepares the reply to r, which is nil if it could not be read.
func newSender(client io.Writer, r *http.Request) *sender {
	if r == nil {
		return &sender{client: client, closing: true}
	}
	return &sender{client: client, old: !r.ProtoAtLeast(1, 1), bodiless: r.Method == http.MethodHead, closing: r.Close}
}

// withhold ends the connection with no reply.
func (s *sender) withhold() { s.client, s.closing = io.Discard, true }

func (s *sender) Header() http.Header {
	if s.header == nil {
		s.header = http.Header{}
	}
	return s.header
}

func (s *sender) WriteHeader(status int) {
	header, version := s.Header(), "HTTP/1.1 "
	if s.old {
		version = "HTTP/1.0 "
	}
	s.bodiless = s.bodiless || status == http.StatusNoContent || status == http.StatusNotModified
	if !s.bodiless && header["Content-Length"] == nil {
		header.Set("Content-Length", "0")
	}
	s.out = writers.Get().(*bufio.Writer)
	s.out.Reset(s.client)
	// A bufio.Writer keeps its first error for Flush.
	for _, part := range [...]string{version, strconv.Itoa(status), " ", http.StatusText(status), "\r\n"} {
		_, _ = s.out.WriteString(part)
	}
	_ = header.Write(s.out)
	switch {
	case s.closing:
		_, _ = s.out.WriteString("Connection: close\r\n")
	case s.old:
		_, _ = s.out.WriteString("Connection: keep-alive\r\n")
	}
	_, _ = s.out.WriteString("\r\n")
}

func (s *sender) Write(body []byte) (int, error) {
	if s.bodiless {
		return len(body), nil
	}
	return s.out.Write(body)
}

// finish sends what is left of the reply.
func (s *sender) finish() {
	if s.out.Flush() != nil {
		s.closing = true
	}
	s.out.Reset(nil)
	writers.Put(s.out)
	s.out = nil
}

// send sends a reply that does not pass through goproxy.
func (s *sender) send(response *http.Response) {
	s.header = response.Header
	s.WriteHeader(response.StatusCode)
	_, _ = io.Copy(s, response.Body) // finish meets any error again
	s.finish()
}
