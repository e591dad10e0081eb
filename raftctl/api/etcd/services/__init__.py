"""etcd's services, one module each. A function here answers one method, whichever protocol has carried the call."""
