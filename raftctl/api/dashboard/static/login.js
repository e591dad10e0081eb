// A bookmark or a colleague's link lacks this browser's login path, so it comes to the login page without the cookie.
// If this browser has logged in, send it on to the same view under its own path.

const { loginPath, next } = document.body.dataset;
const own = localStorage.getItem("loginPath");
if (own === loginPath) localStorage.removeItem("loginPath"); // That login has ended.
else if (own) location.replace(own + next);
